"""The ops, folded by scope. Arcs beside them show what feeds what, and the path of a fault."""

from __future__ import annotations

from itertools import pairwise
from shlex import quote

from stepgate_client.api.errors import CommandError
from stepgate_client.render.markup import Content, Html, classes, tag
from stepgate_client.web.overview import Overview, Row
from stepgate_client.web.session import ChosenTensor, PageState
from stepgate_client.web.widgets import Markup, Panel

MAX_ARCS = 1500
_ROW_HEIGHT, _GUTTER, _INDENT = 24, 52, 14


class GraphPanel(Panel):
    def __init__(self, session: PageState) -> None:
        super().__init__(session, "Graph")
        self._open: frozenset[str] | None = None
        """The scopes that the user has open; None while the server chooses."""
        self._fault: object = None
        self._fetched: object = None
        self._rows: list[Row] = []
        self._path: list[str] = []
        self._more: str | None = None
        with self.bar:
            self._key = Markup("aside")
        with self.body:
            self._list = Markup("scroll", self._pick)

    def _pick(self, name: str) -> None:
        row = next((row for row in self._rows if row["name"] == name), None)
        if row and row["kind"] == "op":
            self.session.select(ChosenTensor(name, row["tensor"]))
        elif row and row["kind"] == "scope":
            scopes = {each["name"] for each in self._rows if each["open"]}
            inside = (name, name[:-1] + ".")
            closed = {each for each in scopes if each.startswith(inside)}
            self._open = frozenset(scopes - closed if row["open"] else scopes | {name})
            self.session.wake()

    def inputs(self, now: Overview) -> object:
        return now.version, self._open, self.session.selection

    async def draw(self, now: Overview) -> None:
        if (now.job, now.fault) != self._fault:
            self._fault, self._open = (now.job, now.fault), None
        if (wanted := (now.version, self._open)) != self._fetched:
            await self._fetch()
            self._fetched = wanted
        chosen = self.session.selection.op if self.session.selection else now.stop["op"]
        rows = [_row(row, self._path, chosen) for row in self._rows]
        outline = tag("div.outline", _arcs(self._rows, self._path, chosen), rows)
        self._list.show(outline, tag("p.faint", self._more) if self._more else None)
        key = [("healthy", "finite"), ("sick", "NaN or Inf")]
        self._key.show(tag("span", tag(f"i.dot.{kind}"), words) for kind, words in key)
        if self._open is None and not self.session.selection:
            self._list.reveal(".origin")

    async def _fetch(self) -> None:
        scopes = [] if self._open is None else ["/", *map(quote, sorted(self._open))]
        try:
            result = await self.session.look(" ".join(["graph", *scopes]))
        except CommandError:
            # This run may lack a scope that the last one had.
            result = await self.session.look("graph")
        self._rows, self._path = result["graph"], result["fault"]["path"]
        self._more = result.get("more") and "More rows follow. Fold a scope to see them."
        if not self._rows:
            raise CommandError("No op has run yet.")


def _row(row: Row, path: list[str], chosen: str | None) -> Html:
    name = row["name"]
    origin = row["first_bad"] and not row["open"]
    marks = classes(lit=name in path, origin=origin, chosen=name == chosen, idle=not row["ran"])
    health = "sick" if row["bad"] else "healthy" if row["ran"] else "idle"
    caret = ("▾" if row["open"] else "▸") if row["kind"] == "scope" else ""
    return tag(
        f"div.op.{row['kind']}{marks}",
        tag(f"i.dot.{health}"),
        tag("span.caret", caret, style=f"margin-left:{row['depth'] * _INDENT}px"),
        tag("span.name", name),
        tag("span.badge", "first bad op") if origin else None,
        tag("span.detail", row["detail"]),
        title=f"{name}\n{row['detail']}",
        data_pick=name,
        tabindex=0,
    )


def _arcs(rows: list[Row], path: list[str], chosen: str | None) -> Content:
    places = {row["name"]: place for place, row in enumerate(rows)}
    lit = list(pairwise(path))
    edges = [(source, row["name"]) for row in rows for source in row["inputs"]]
    near = [edge for edge in edges if chosen in edge]
    arcs = []
    for kind, group in (("plain", edges[:MAX_ARCS]), ("near", near[:MAX_ARCS]), ("lit", lit)):
        for source, reader in group:
            if source in places and reader in places:
                start, end = ((places[name] + 0.5) * _ROW_HEIGHT for name in (source, reader))
                bulge = _GUTTER - min(_GUTTER * 1.2, 8 + 2.2 * abs(end - start) ** 0.5)
                shape = f"M{_GUTTER} {start}C{bulge:.0f} {start} {bulge:.0f} {end} {_GUTTER} {end}"
                arcs.append(tag(f"path.{kind}", d=shape))
    return tag("svg", arcs, width=_GUTTER, height=len(rows) * _ROW_HEIGHT)
