"""The worker's source, with the guilty line marked. A click on a line sets a breakpoint."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import PurePath
from shlex import quote
from typing import Any

from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Number, String

from stepgate_client.api.errors import CommandError
from stepgate_client.render.markup import Content, Html, classes, tag
from stepgate_client.render.reports import stack_headline
from stepgate_client.render.values import one_line
from stepgate_client.web.overview import Overview, Row
from stepgate_client.web.session import PageState
from stepgate_client.web.widgets import Choice, Markup, Panel
from stepgate_common.findings import identity
from stepgate_common.inspection.nodes import same_file

MAX_LINES = 3000
"""Of a longer file, this many lines around the marked one are shown."""
MAX_LINE_LENGTH = 400
_TOKEN_CLASSES = {Comment: "comment", Keyword: "keyword", Number: "literal", String: "string"}


@dataclass(frozen=True)
class SourceListing:
    """Lines of one file, as `ps` gives them."""

    file: str = ""
    lines: list[Row] = field(default_factory=list)
    marks: dict[str, int] = field(default_factory=dict)
    """The marked lines by their class, the one to scroll to first."""
    files: list[str] = field(default_factory=list)
    """All that can be chosen."""
    hint: str | None = None


class SourcePanel(Panel):
    def __init__(self, session: PageState) -> None:
        super().__init__(session, "Source")
        self._picked_file: str | None = None
        self._listing = SourceListing()
        self._armed: set[str] = set()
        self._about: object = None
        self._picked_finding: object = None
        self._follows_finding = False
        """Whether a finding's tab was clicked after any op or frame was."""
        with self.bar:
            self._files = Choice("File", self._pick_file)
            self._hint = Markup("aside")
        self._files.offer({}, None)
        with self.body:
            self._lines = Markup("scroll code", self._toggle)
        with self.card:
            self._breakpoints = Markup("chips", lambda number: session.run(f"delete {number}"))

    def _pick_file(self, file: str) -> None:
        self._picked_file = file
        self.session.wake()

    async def _toggle(self, line: str) -> None:
        if self.session.overview.state in ("recorded", "ended"):
            return
        numbers = _breakpoints_in(self._listing.file, self.session.overview).get(line)
        place = quote(f"{self._listing.file}:{line}")
        await self.session.run(f"delete {' '.join(numbers)}" if numbers else f"break {place}")

    def can_draw(self, now: Overview) -> bool:
        quoted = (self.session.finding or {}).get("file")
        return now.readable or (now.state in ("hung", "ended") and bool(quoted))

    def inputs(self, now: Overview) -> object:
        session = self.session
        chosen = session.selection, session.frame, self._picked_file
        return now.version, session.finding, session.picked_finding, chosen

    async def refresh(self) -> None:
        """Breakpoints and watches come and go while the job runs, when nothing else is drawn."""
        await super().refresh()
        now = self.session.overview
        self._breakpoints.show(map(_chip, now.breakpoints if now.state != "ended" else ()))
        if set(_breakpoints_in(self._listing.file, now)) != self._armed:
            self._show_lines()

    async def draw(self, now: Overview) -> None:
        frames = []
        if now.readable:
            with suppress(CommandError):  # A recording may have kept none.
                frames = (await self.session.look("bt"))["stacks"][1:]
        outer: Row = next((each for each in frames[1:] if each["chosen"]), {})
        moved = self._note_move(now, outer)
        if now.readable:
            listing = await self._fetch(now, frames, outer)
        else:
            listing = _quoted_in(self.session.finding or {}, self._picked_file)
        before, self._listing = self._listing, listing
        self._show_lines()
        self._hint.show(listing.hint)
        self._files.offer(_labels(listing.files), listing.file, least=1)
        if listing.marks and (moved or listing.file != before.file):
            self._lines.reveal(f".{next(iter(listing.marks))}")

    def _note_move(self, now: Overview, outer: Row) -> bool:
        """Whether there is another line to go to, and so to leave the file that was picked."""
        finding = self.session.picked_finding
        picked = finding and identity(finding)
        if (about := (now.place, self.session.selection, outer, picked)) == self._about:
            return False
        self._follows_finding = bool(picked) and picked != self._picked_finding
        self._about, self._picked_finding, self._picked_file = about, picked, None
        return True

    async def _fetch(self, now: Overview, frames: list[Row], outer: Row) -> SourceListing:
        look, selection = self.session.look, self.session.selection
        files = [row["file"] for row in (await look("ls --all"))["files"]]
        on_stack = (each["file"] for each in frames)
        files = list(dict.fromkeys(filter(None, (now.stop["file"], *on_stack, *files))))
        guilty = self.session.picked_finding or now.fault or {}
        made = (await look(f"ni {quote(selection.op)}"))["op"] if selection else {}
        made = {} if self._follows_finding else outer or made
        elsewhere = guilty.get("file") and guilty["file"] not in files
        if self._follows_finding and elsewhere and self._picked_file not in files:
            return _quoted_in(guilty, self._picked_file, files)
        wanted = (self._picked_file, made.get("file"), guilty.get("file"))
        named = next((quote(file) for file in wanted if file and file in files), "")
        source = (await look(f"ps {named} --all"))["source"]
        marks = {
            name: at["line"]
            for name, at in (("chosen", made), ("guilty", guilty), ("here", now.stop))
            if at.get("file") == source["file"] and at["line"]
        }
        first = max(0, next(iter(marks.values()), 0) - MAX_LINES // 2)
        lines = source["lines"][first : first + MAX_LINES]
        hint = "Click a line to break there" if now.state == "held" else None
        return SourceListing(source["file"], lines, marks, files, hint)

    def _show_lines(self) -> None:
        listing = self._listing
        self._armed = set(_breakpoints_in(listing.file, self.session.overview))
        colored = _colored(tuple(line["text"][:MAX_LINE_LENGTH] for line in listing.lines))
        self._lines.show(
            _line(line, code, listing.marks, str(line["line"]) in self._armed)
            for line, code in zip(listing.lines, colored, strict=True)
        )


def _quoted_in(finding: Row, picked: str | None, others: Sequence[str] = ()) -> SourceListing:
    """The lines that a finding and its stacks quote, for when no rank can give the whole file."""
    quoted: dict[str, dict[int, Row]] = defaultdict(dict)

    def add(at: Row, text: str | None) -> Row:
        row: Row = {
            "line": at["line"] or 0,
            "text": text or "",
            "notes": [],
            "ops": 0,
            "quoted": True,
        }
        return quoted[at["file"]].setdefault(row["line"], row)

    add(finding, finding["source"])
    for stack in finding["stacks"]:
        for at in stack["frames"]:
            add(at, at["text"])["notes"].append(f"in {at['function']}, on {stack_headline(stack)}")
    file = picked if picked and picked in quoted else finding["file"]
    lines = [row for _, row in sorted(quoted[file].items())]
    marks = {"guilty": finding["line"]} if file == finding["file"] else {}
    files = list(dict.fromkeys((*quoted, *others)))
    return SourceListing(file, lines, marks, files, "Only the lines that the finding quotes")


def _labels(files: list[str]) -> dict[str, str]:
    """A file goes by its name, unless another has the same."""
    names = [PurePath(file).name for file in files]
    return {
        file: one_line(name if names.count(name) == 1 else file)
        for file, name in zip(files, names, strict=True)
    }


def _breakpoints_in(file: str, now: Overview) -> dict[str, list[str]]:
    """The numbers of the breakpoints on each line of a file."""
    found: dict[str, list[str]] = {}
    for each in now.breakpoints:
        typed, _, line = (each["target"] or "").rpartition(":")
        if each["kind"] == "line" and same_file(file, typed):
            found.setdefault(line, []).append(str(each["id"]))
    return found


def _line(line: Row, code: Content, marks: dict[str, int], armed: bool) -> Html:
    marked = {name: number == line["line"] for name, number in marks.items()}
    notes = line["notes"] if line.get("quoted") else line["notes"][-1:] * any(marked.values())
    return tag(
        f"div.line{classes(armed=armed, ops=line['ops'], **marked)}",
        tag("span.lineno", line["line"]),
        tag("code", code),
        (tag("span.note", note) for note in dict.fromkeys(notes)),
        title="\n".join(line["notes"]) or None,
        data_pick=line["line"],
        tabindex=0 if line["ops"] else None,
    )


def _chip(each: Row) -> Html:
    target = PurePath(each["target"]).name if each["kind"] == "line" else each["target"]
    condition = f" if {each['condition']}" if each["condition"] else ""
    words = f"{'watch' if each['kind'] == 'watch' else 'break'} {target}{condition}"
    return tag("button.chip", words, " ×", title="Delete", data_pick=each["id"])


@lru_cache(maxsize=4)
def _colored(lines: tuple[str, ...]) -> list[list[Content]]:
    colored: list[list[Content]] = [[]]
    lexer: Any = PythonLexer()  # Its stubs take a token's type for a string.
    # The unprocessed tokens leave blank lines and stray carriage returns where they are.
    for _, token, text in lexer.get_tokens_unprocessed("\n".join(lines) + "\n"):
        name = next((name for kind, name in _TOKEN_CLASSES.items() if token in kind), None)
        for number, part in enumerate(text.split("\n")):
            if number:
                colored.append([])
            colored[-1].append(tag(f"span.{name}", part) if name else part)
    return colored[: len(lines)]
