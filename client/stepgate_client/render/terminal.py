"""Blocks as one string for a terminal, a pipe or a file."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TextIO

from rich.console import Console
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from stepgate_client.api.blocks import Block
from stepgate_client.render import charts, layouts, reports
from stepgate_client.render.layouts import Hanging, Lines, Screen
from stepgate_client.render.values import MALFORMED, as_json, lines

PLAIN = Screen()
# Beside a lead that leaves fewer columns than this, text wraps under the lead.
_MIN_BODY_WIDTH = 20
# Kinds that get a blank line above them.
_SET_APART = frozenset({"table", "tree", "findings"})

_LAYOUTS: dict[str, Callable[[Block, Screen], Lines]] = {
    "text": layouts.text,
    "record": layouts.record,
    "table": layouts.table,
    "tree": layouts.tree,
    "source": layouts.source,
    "stop": reports.stop,
    "findings": reports.findings,
    "tensor": reports.tensor,
    "download": reports.download,
    "series": charts.series,
    "histogram": charts.histogram,
}


def wants_color() -> bool:
    return not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def screen_of(stream: TextIO) -> Screen:
    """What a stream can show now: a window may be resized at any time."""
    try:
        return Screen(os.get_terminal_size(stream.fileno()).columns or None, wants_color())
    except (OSError, ValueError):
        return PLAIN


def render(blocks: Iterable[Block], screen: Screen = PLAIN) -> str:
    items: list[Text | Hanging | Table] = []
    for block in _without_repeated_source(list(blocks)):
        laid_out = list(_lay_out(block, screen))
        if items and laid_out and (block.title or block.kind in _SET_APART):
            items.append(Text())
        items += laid_out
    return _draw(items, screen)


def _without_repeated_source(blocks: list[Block]) -> list[Block]:
    """A stop need not quote the line that the finding below it quotes."""
    with suppress(*MALFORMED):
        stop, findings = blocks[:2]
        if stop.kind == "stop" and stop.data["source"] == findings.data[0]["source"]:
            return [replace(stop, data=stop.data | {"source": None}), *blocks[1:]]
    return blocks


def render_lines(laid_out: Iterable[Text], screen: Screen) -> str:
    return _draw(laid_out, screen)


def render_message(message: str, screen: Screen, style: str = "") -> str:
    return _draw((Text(line, style) for line in lines(message)), screen)


def _lay_out(block: Block, screen: Screen) -> Lines:
    if block.title:
        yield from (Text(line, "bold") for line in lines(block.title))
    try:
        yield from list(_LAYOUTS[block.kind](block, screen))
    except MALFORMED:
        yield from layouts.text(replace(block, data=as_json(block.data)), screen)


def _draw(items: Iterable[Text | Hanging | Table], screen: Screen) -> str:
    console = Console(file=io.StringIO(), width=screen.width or charts.DEFAULT_WIDTH, height=25)
    drawn = []
    for item in items:
        if isinstance(item, Table):
            drawn += [_paint(row, screen) for row in console.render_lines(item, pad=False)]
            continue
        for line in _wrap(item, console, screen):
            line.rstrip()
            drawn.append(
                _paint(Text.assemble(line).render(console), screen) if screen.color else line.plain
            )
    return "\n".join(drawn)


def _wrap(item: Text | Hanging, console: Console, screen: Screen) -> Iterator[Text]:
    whole = item if isinstance(item, Text) else Text.assemble(item.lead, item.body)
    if screen.width is None or whole.cell_len <= screen.width:
        yield whole
    elif isinstance(item, Text) or screen.width - item.lead.cell_len < _MIN_BODY_WIDTH:
        yield from whole.wrap(console, screen.width)
    else:
        indent = item.lead.cell_len
        for index, part in enumerate(item.body.wrap(console, screen.width - indent)):
            yield Text.assemble(" " * indent if index else item.lead, part)


def _paint(segments: Iterable[Segment], screen: Screen) -> str:
    return "".join(
        style.render(text) if style and screen.color else text for text, style, _ in segments
    ).rstrip()
