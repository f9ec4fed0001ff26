"""Blocks as HTML: for a notebook, and for the browser view's console and the report."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any

from stepgate_client.api.blocks import Block
from stepgate_client.render import svg
from stepgate_client.render.markup import Content, Html, classes, join, tag
from stepgate_client.render.reports import (
    finding_headline,
    layer_lines,
    places_of,
    rows_line,
    stack_headline,
)
from stepgate_client.render.terminal import render
from stepgate_client.render.values import MALFORMED, cell, heading, shown_keys

_OPEN_STACKS = 2


@cache
def stylesheet() -> Html:
    """The rules for what this module makes, inside an element of the class `stepgate`."""
    return Html((files(__package__) / "blocks.css").read_text(encoding="utf-8"))


def render_html(blocks: Iterable[Block]) -> Html:
    """A fragment that brings its own styles."""
    # The "ignore" classes keep a notebook from reading "$" in a name as mathematics.
    style = tag("style", stylesheet())
    return tag("div.stepgate.tex2jax_ignore.mathjax_ignore", style, blocks_html(blocks))


def blocks_html(blocks: Iterable[Block]) -> Html:
    return join(map(_block, blocks))


def _block(block: Block) -> Html:
    try:
        body = _LAYOUTS.get(block.kind, _preformatted)(block)
    except MALFORMED:
        body = _preformatted(block)
    return join(tag("p.title", block.title) if block.title else None, body)


def _preformatted(block: Block) -> Html:
    return tag("pre", render([replace(block, title="")]))


def _table(block: Block) -> Content:
    keys = shown_keys(block.columns, block.data)
    numeric = {
        key: classes(number=any(type(row.get(key)) in (int, float) for row in block.data))
        for key in keys
    }
    head = tag("tr", (tag(f"th{numeric[key]}", heading(key)) for key in keys))
    rows = [
        tag(
            f"tr{classes(bad=row.get('bad'))}",
            (tag(f"td{numeric[key]}", cell(key, row.get(key))) for key in keys),
        )
        for row in block.data
    ]
    return tag("table", tag("thead", head), tag("tbody", rows), hidden=None if rows else "")


def _record(block: Block) -> Content:
    rows = [
        tag("tr", tag("th", heading(key)), tag("td", cell(key, block.data.get(key))))
        for key in block.columns
    ]
    return tag("table", rows) if rows else None


def finding_card(finding: Mapping[str, Any]) -> Html:
    """One finding: what and where, the line, then the cause, the evidence and the fix."""
    inputs = [f"{each['name']}  {each.get('summary', '')}" for each in finding.get("inputs") or ()]
    facts: dict[str, list[str]] = {
        "cause": [finding.get("message") or ""],
        "rows": [rows_line(finding)],
        "layers": layer_lines(finding),
        "input": inputs,
        "path": [" → ".join(finding["path"])] if len(finding.get("path") or ()) > 1 else [],
        "then": finding.get("consequences") or [],
        "fix": [finding.get("fix") or ""],
    }
    listed = [
        tag(f"div.{label}", tag("dt", label), tag("dd", (tag("div", item) for item in items)))
        for label, items in facts.items()
        if any(items)
    ]
    head = tag(
        "div.head",
        tag("span.kind", heading(finding.get("kind") or "finding")),
        tag("b", finding_headline(finding)),
        tag("span.faint", heading(finding.get("evidence") or "")),
    )
    code = [_place(label, at) for label, at in places_of(finding)]
    stacks = [_stack(each, n < _OPEN_STACKS) for n, each in enumerate(finding.get("stacks") or ())]
    frames = list(map(_variables, finding.get("frames") or ()))
    return tag("div.finding", head, code, tag("dl", listed), stacks, frames)


def _variables(frame: Mapping[str, Any]) -> Html:
    place = f"{frame['file'].rpartition('/')[2]}:{frame['line']}"
    lines = [tag("pre", f"{each['name']}  {each['value']}") for each in frame["variables"]]
    return tag("details", tag("summary", f"Variables of {frame['function']}, {place}"), lines)


def _place(label: str, at: Mapping[str, Any]) -> Html:
    folder, slash, name = at["file"].rpartition("/")
    line, run = f":{at.get('line')}" * bool(at.get("line")), f"{label}  " * (label != "at")
    place = tag("span.faint", run, tag("span.folder", folder, slash), name, line)
    return tag("pre", place, "  ", (at.get("source") or "").strip())


def _stack(stack: Mapping[str, Any], is_open: bool) -> Html:
    frames = [
        tag(
            "pre",
            tag("span.faint", f"{frame['file']}:{frame['line']} {frame['function']}"),
            "  ",
            (frame.get("text") or "").strip(),
        )
        for frame in stack["frames"]
    ]
    summary = tag("summary", f"Stack of {stack_headline(stack)}")
    return tag("details", summary, frames, open="" if is_open else None)


_LAYOUTS: dict[str, Callable[[Block], Content]] = {
    "table": _table,
    "record": _record,
    "series": svg.series,
    "histogram": svg.histogram,
    "findings": lambda block: [finding_card(finding) for finding in block.data],
}
