"""Blocks as HTML for a notebook. Every string from the server passes through `escape`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from html import escape

from stepgate_client._blocks import Block
from stepgate_client.render.charts import finite_points, non_finite_note
from stepgate_client.render.terminal import render
from stepgate_client.render.values import MALFORMED, cell, heading, one_line, shown_keys

_COLORS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#9467bd", "#8c564b", "#17becf")
_BAD = ' style="color:#d62728;font-weight:bold"'
# The plotting area of a chart, and the margins that hold its labels, in pixels.
_WIDTH, _HEIGHT, _LEFT, _MARGIN = 480, 180, 80, 20


def render_html(blocks: Iterable[Block]) -> str:
    # These classes keep a notebook from reading "$" in a name as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(_block, blocks))}</div>'


def _block(block: Block) -> str:
    title = f"<p><b>{escape(one_line(block.title))}</b></p>" if block.title else ""
    try:
        return title + _LAYOUTS.get(block.kind, _preformatted)(block)
    except MALFORMED:
        return title + _preformatted(block)


def _preformatted(block: Block) -> str:
    return f"<pre>{escape(render([replace(block, title='')]))}</pre>"


def _table(block: Block) -> str:
    keys = shown_keys(block.columns, block.data)
    head = "".join(f"<th>{escape(heading(key))}</th>" for key in keys)
    body = "".join(
        f"<tr{_BAD if row.get('bad') else ''}>"
        + "".join(f"<td>{escape(cell(key, row.get(key)))}</td>" for key in keys)
        + "</tr>"
        for row in block.data
    )
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _record(block: Block) -> str:
    rows = "".join(
        f"<tr><th>{escape(heading(key))}</th><td>{escape(cell(key, block.data.get(key)))}</td></tr>"
        for key in block.columns
    )
    return f"<table>{rows}</table>"


def _series(block: Block) -> str:
    curves = [finite_points(series) for series in block.data]
    steps = [step for points in curves for step, _ in points]
    values = [value for points in curves for _, value in points]
    first, last, low, high = min(steps), max(steps), min(values), max(values)
    shapes = legend = ""
    for index, (series, points) in enumerate(zip(block.data, curves, strict=True)):
        color = _COLORS[index % len(_COLORS)]
        # The first point is given twice, so that a lone one still shows as a dot.
        path = " ".join(
            f"{_WIDTH * _share(step, first, last):.1f},"
            f"{_HEIGHT * (1 - _share(value, low, high)):.1f}"
            for step, value in points[:1] + points
        )
        shapes += (
            f'<polyline points="{path}" fill="none" stroke="{color}" stroke-width="2"'
            ' stroke-linecap="round"/>'
        )
        legend += (
            f'<div><span style="color:{color}">■</span> {escape(one_line(series["name"]))}'
            f" <span{_BAD}>{escape(non_finite_note(series))}</span></div>"
        )
    return _chart(shapes, f"step {first:.0f}", f"step {last:.0f}", low, high) + legend


def _share(value: float, low: float, high: float) -> float:
    return (value - low) / (high - low) if high > low else 0.5


def _histogram(block: Block) -> str:
    counts, edges = block.data["counts"], [float(edge) for edge in block.data["edges"]]
    most, width = max(counts), _WIDTH / len(counts)
    bars = "".join(
        f'<rect x="{index * width:.1f}" y="{_HEIGHT * (1 - count / most):.1f}"'
        f' width="{width * 0.95:.1f}" height="{_HEIGHT * count / most:.1f}" fill="{_COLORS[0]}"/>'
        for index, count in enumerate(counts)
    )
    name = f"<div>{escape(one_line(block.data['name']))}</div>"
    return _chart(bars, f"{edges[0]:.4g}", f"{edges[-1]:.4g}", 0, most) + name


def _chart(shapes: str, left: str, right: str, low: float, high: float) -> str:
    below = _HEIGHT + _MARGIN - 5
    return (
        f'<svg width="{_LEFT + _WIDTH + _MARGIN}" height="{_HEIGHT + 2 * _MARGIN}" role="img"'
        f' font-size="11" fill="currentColor"><g transform="translate({_LEFT},{_MARGIN})">'
        f'<path d="M0 0V{_HEIGHT}H{_WIDTH}" fill="none" stroke="gray"/>{shapes}'
        f'<text x="-5" y="8" text-anchor="end">{high:.4g}</text>'
        f'<text x="-5" y="{_HEIGHT}" text-anchor="end">{low:.4g}</text>'
        f'<text y="{below}">{left}</text>'
        f'<text x="{_WIDTH}" y="{below}" text-anchor="end">{right}</text></g></svg>'
    )


_LAYOUTS: dict[str, Callable[[Block], str]] = {
    "table": _table,
    "record": _record,
    "series": _series,
    "histogram": _histogram,
}
