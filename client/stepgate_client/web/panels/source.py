"""The worker's source, with the guilty line marked. A click on a line sets a breakpoint."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from pathlib import PurePath
from shlex import quote
from typing import Any

from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Number, String

from stepgate_client.api.errors import CommandError
from stepgate_client.render.markup import Content, Html, classes, tag
from stepgate_client.render.values import one_line
from stepgate_client.web.overview import Overview, Row
from stepgate_client.web.session import PageState
from stepgate_client.web.widgets import Choice, Markup, Panel
from stepgate_common.inspection.nodes import same_file

MAX_LINES = 3000
"""Of a longer file, this many lines around the marked one are shown."""
MAX_LINE_LENGTH = 400
_TOKEN_CLASSES = {Comment: "comment", Keyword: "keyword", Number: "literal", String: "string"}


class SourcePanel(Panel):
    def __init__(self, session: PageState) -> None:
        super().__init__(session, "Source")
        self._picked_file: str | None = None
        self._file = ""
        self._about: object = None
        with self.bar:
            self._files = Choice("File", self._pick_file)
            self._hint = Markup("aside")
        self._files.offer({}, None)
        with self.body:
            self._lines = Markup("scroll code", self._toggle)
            self._breakpoints = Markup("chips", lambda number: session.run(f"delete {number}"))

    def _pick_file(self, file: str) -> None:
        self._picked_file = file
        self.session.wake()

    async def _toggle(self, line: str) -> None:
        if self.session.overview.state == "recorded":
            return
        numbers = _breakpoints_in(self._file, self.session.overview).get(line)
        place = quote(f"{self._file}:{line}")
        await self.session.run(f"delete {' '.join(numbers)}" if numbers else f"break {place}")

    def inputs(self, now: Overview) -> object:
        session = self.session
        chosen = session.selection, session.frame, self._picked_file
        return now.place, now.breakpoints, session.edits, chosen

    async def draw(self, now: Overview) -> None:
        look, selection = self.session.look, self.session.selection
        frames = []
        with suppress(CommandError):  # A recording may have kept none.
            frames = (await look("bt"))["stacks"][1:]
        outer: Row = next((each for each in frames[1:] if each["chosen"]), {})
        if moved := (now.place, selection, outer) != self._about:
            self._about, self._picked_file = (now.place, selection, outer), None
        files = [row["file"] for row in (await look("ls --all"))["files"]]
        on_stack = (each["file"] for each in frames)
        files = list(dict.fromkeys(filter(None, (now.stop["file"], *on_stack, *files))))
        guilty = now.fault or {}
        made = (await look(f"ni {quote(selection.op)}"))["op"] if selection else {}
        made = outer or made
        wanted = (self._picked_file, made.get("file"), guilty.get("file"))
        named = next((quote(file) for file in wanted if file and file in files), "")
        source = (await look(f"ps {named} --all"))["source"]
        file, lines = source["file"], source["lines"]
        marks = {
            name: at["line"]
            for name, at in (("chosen", made), ("guilty", guilty), ("here", now.stop))
            if at.get("file") == file and at["line"]
        }
        first = max(0, next(iter(marks.values()), 0) - MAX_LINES // 2)
        lines = lines[first : first + MAX_LINES]
        colored = _colored(tuple(line["text"][:MAX_LINE_LENGTH] for line in lines))
        armed = _breakpoints_in(file, now)
        self._lines.show(
            _line(line, code, marks, str(line["line"]) in armed)
            for line, code in zip(lines, colored, strict=True)
        )
        self._hint.show("Click a line to break there" if now.state == "held" else None)
        self._files.offer(_labels(files), file, least=1)
        self._breakpoints.show(map(_chip, now.breakpoints))
        if marks and (moved or file != self._file):
            self._lines.reveal(f".{next(iter(marks))}")
        self._file = file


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
    return tag(
        f"div.line{classes(armed=armed, ops=line['ops'], **marked)}",
        tag("span.lineno", line["line"]),
        tag("code", code),
        tag("span.note", line["notes"][-1:]) if any(marked.values()) else None,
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
