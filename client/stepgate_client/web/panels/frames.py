"""The script's frames, and the variables of the chosen one. A click on a variable opens it."""

from __future__ import annotations

from pathlib import PurePath

from stepgate_client.api.errors import CommandError
from stepgate_client.render.markup import Html, classes, tag
from stepgate_client.render.reports import stack_headline
from stepgate_client.web.overview import Overview, Row
from stepgate_client.web.session import PageState
from stepgate_client.web.widgets import Markup, Panel

MAX_OPEN = 32


class FramesPanel(Panel):
    def __init__(self, session: PageState) -> None:
        super().__init__(session, "Frames")
        self._open: dict[str, None] = {}
        """The expressions whose parts are shown, oldest first."""
        with self.body:
            self._frames = Markup("scroll calls", lambda number: session.run(f"frame {number}"))
            self._variables = Markup("scroll variables", self._toggle)

    def _toggle(self, expression: str) -> None:
        kept = [each for each in self._open if each != expression][-MAX_OPEN:]
        self._open = dict.fromkeys(kept if expression in self._open else [*kept, expression])
        self.session.wake()

    def can_draw(self, now: Overview) -> bool:
        left = any(each.get("frames") or each.get("stacks") for each in now.findings)
        return now.readable or now.state == "hung" or (now.state == "ended" and left)

    def inputs(self, now: Overview) -> object:
        return now.version, self.session.frame, list(self._open), self._kept_stacks(now)

    def _kept_stacks(self, now: Overview) -> list[Row]:
        """Where the ranks were at a hang or a crash: by the finding shown, or else the first."""
        findings = self.session.finding or {}, *now.findings
        return next((each["stacks"] for each in findings if each.get("stacks")), [])

    async def draw(self, now: Overview) -> None:
        try:
            frames = (await self.session.look("bt"))["stacks"][1:]
        except CommandError:
            if not (stacks := self._kept_stacks(now)):
                raise
            self._frames.show()
            self._variables.show(map(_kept_stack, stacks))
            return
        self._frames.show(map(_frame, range(len(frames)), frames))
        variables = (await self.session.look("locals"))["locals"] if frames else []
        rows = [{"name": v["name"], "detail": v["value"], "bad": v.get("bad")} for v in variables]
        self._variables.show(await self._listed("", rows))

    async def _listed(self, owner: str, rows: list[Row]) -> list[Html]:
        listed = []
        for row in rows:
            name = row["name"]
            path = f"{owner}{'.' * bool(owner and name[:1] != '[')}{name}"
            listed.append(
                tag(
                    f"div.variable{classes(sick=row['bad'])}",
                    tag("span.name", name),
                    tag("span.faint", row["detail"]),
                    title=row["detail"],
                    data_pick=path if row["detail"] else None,
                    tabindex=0,
                )
            )
            if path in self._open:
                listed.append(tag("div.parts", await self._parts(path)))
        return listed

    async def _parts(self, path: str) -> list[Html]:
        try:
            result = await self.session.look(f"p {path} --depth 1")
        except CommandError as error:
            return [tag("div.faint", str(error))]
        if "tensor" in result:
            return [tag("pre", result["tensor"]["text"])]
        whole, *parts = result["value"]
        return await self._listed(path, parts) if parts else [tag("pre", whole["detail"])]


def _kept_stack(stack: Row) -> Html:
    calls = (tag("div.call", _call(at), title=at["text"]) for at in stack["frames"])
    return tag("div.kept", tag("p.title", f"Stack of {stack_headline(stack)}"), calls)


def _call(row: Row) -> list[Html]:
    place = f"{PurePath(row['file']).name}:{row['line']}"
    return [tag("span.name", row["function"]), tag("span.faint", place)]


def _frame(number: int, row: Row) -> Html:
    return tag(
        f"div.call{classes(chosen=row['chosen'])}",
        _call(row),
        data_pick=number,
        tabindex=0,
    )
