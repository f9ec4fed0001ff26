"""The general kinds of block, laid out for a terminal: text, records, tables, trees and source."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len
from rich.table import Table
from rich.text import Text

from stepgate_client.api.blocks import Block
from stepgate_client.render.values import cell, heading, lines, one_line, shown_keys

BAD = "bold red"
FAINT = "dim"
NAME = "cyan"
MAX_TREE_DEPTH = 100
# A table whose columns would be squeezed below this is shown as one record per row.
MIN_COLUMN_WIDTH = 12
# The server sizes a page by its rows, so a longer table than this keeps each row on one line.
MAX_WRAPPED_ROWS = 12
MIN_UNWRAPPED_WIDTH = 72


@dataclass(frozen=True)
class Screen:
    """Where text goes. With no `width`, lines are never wrapped."""

    width: int | None = None
    color: bool = False


@dataclass(frozen=True)
class Hanging:
    """A line whose `body` wraps beside its `lead`, not under it."""

    lead: Text
    body: Text


Lines = Iterator[Text | Hanging | Table]


def labelled(label: str, body: str | Text, style: str = FAINT) -> Hanging:
    return Hanging(Text(label, style), Text(body) if isinstance(body, str) else body)


def text(block: Block, screen: Screen) -> Lines:
    for line in lines(block.data):
        body = line.lstrip(" ")
        yield labelled(line[: len(line) - len(body)], body, "")


def record(block: Block, screen: Screen) -> Lines:
    yield from _fields(block.columns, block.data)


def _fields(keys: Sequence[str], row: Mapping[str, Any]) -> Lines:
    width = max((cell_len(heading(key)) for key in keys), default=0)
    for key in keys:
        value = row.get(key)
        label = heading(key)
        for line in lines(value) if isinstance(value, str) else [cell(key, value)]:
            yield labelled(f"{label:<{width}}  ", Text(line, BAD if row.get("bad") else ""))
            label = ""


def table(block: Block, screen: Screen) -> Lines:
    rows = block.data
    if not rows:
        return
    keys = shown_keys(block.columns, rows)
    columns = [[heading(key), *(cell(key, row.get(key)) for row in rows)] for key in keys]
    numeric = [all(_is_number(row.get(key)) for row in rows) for key in keys]
    if any(row.get("bad") for row in rows):
        columns.insert(0, ["", *("!" if row.get("bad") else "" for row in rows)])
        numeric.insert(0, False)
    widths = [max(map(cell_len, column)) for column in columns]
    styles = [FAINT, *(BAD if row.get("bad") else "" for row in rows)]
    styled_rows = zip(zip(*columns, strict=True), styles, strict=True)
    gaps = 2 * (len(columns) - 1)
    if screen.width is None or sum(widths) + gaps <= screen.width:
        # The usual case, and many times faster than rich's layout on a long listing.
        for cells, style in styled_rows:
            yield Text("  ".join(map(_padded, cells, widths, numeric)), style)
    elif len(rows) > MAX_WRAPPED_ROWS and screen.width >= MIN_UNWRAPPED_WIDTH:
        # A long cell pushes the rest of its row along, so that names stay whole.
        widths = _squeezed(widths, screen.width - gaps)
        for cells, style in styled_rows:
            line = Text(_ragged(cells, widths, numeric), style)
            line.truncate(screen.width, overflow="ellipsis")
            yield line
    elif sum(min(width, MIN_COLUMN_WIDTH) for width in widths) + gaps <= screen.width:
        grid = Table.grid(padding=(0, 2))
        for width, right in zip(widths, numeric, strict=True):
            grid.add_column(
                justify="right" if right else "left",
                overflow="fold",
                no_wrap=width <= MIN_COLUMN_WIDTH,
            )
        for cells, style in styled_rows:
            grid.add_row(*(Text(value, style) for value in cells))
        yield grid
    else:
        for index, row in enumerate(rows):
            if index:
                yield Text()
            yield from _fields([*keys, "bad"] if row.get("bad") else keys, row)


def _squeezed(widths: list[int], room: int) -> list[int]:
    """Narrows the widest column, if the last would otherwise have too little of `room` left."""
    widest = widths.index(max(widths[:-1], default=widths[0]))
    excess = sum(widths[:-1]) + min(widths[-1], MIN_COLUMN_WIDTH) - room
    narrowed = min(widths[widest], max(MIN_COLUMN_WIDTH, widths[widest] - excess))
    return [*widths[:widest], narrowed, *widths[widest + 1 :]]


def _ragged(cells: Sequence[str], widths: Sequence[int], numeric: Sequence[bool]) -> str:
    """A row whose cells return to their columns as soon as there is room."""
    line, end = "", 0
    for value, width, right in zip(cells, widths, numeric, strict=True):
        end += width
        line += _padded(value, end - cell_len(line), right) + "  "
        end += 2
    return line.rstrip()


def _is_number(value: Any) -> bool:
    return value in (None, "nan", "inf", "-inf") or type(value) in (int, float)


def _padded(value: str, width: int, right: bool) -> str:
    padding = " " * (width - cell_len(value))
    return padding + value if right else value + padding


def tree(block: Block, screen: Screen) -> Lines:
    # Read from the bottom up, a branch is open while a later sibling is known to follow.
    open_depths: set[int] = set()
    drawn = []
    for node in reversed(block.data):
        depth = min(node["depth"], MAX_TREE_DEPTH)
        lead = "".join("│ " if level in open_depths else "  " for level in range(1, depth))
        if depth > 0:
            lead += "├ " if depth in open_depths else "└ "
        open_depths = {level for level in open_depths if level < depth} | {depth}
        body = Text.assemble((one_line(node["name"]), BAD if node.get("bad") else NAME))
        if node.get("bad"):
            body.append(" !", BAD)
        if node.get("detail"):
            body.append(f"  {one_line(node['detail'])}")
        drawn.append(labelled(lead, body))
    yield from reversed(drawn)


def source(block: Block, screen: Screen) -> Lines:
    if not block.title:
        yield Text(one_line(block.data["file"]), "bold")
    entries = block.data["lines"]
    width = max((len(str(entry["line"])) for entry in entries), default=0)
    for entry in entries:
        marked = entry.get("marked")
        code = Text(one_line(entry["text"].expandtabs(4)), "bold" if marked else "")
        lead = f"{'>' if marked else ' '} {entry['line']:>{width}d}  "
        yield labelled(lead, code, BAD if marked else FAINT)
        for note in entry.get("notes") or ():
            yield labelled(" " * (width + 4) + "└ ", Text(one_line(note), NAME))
