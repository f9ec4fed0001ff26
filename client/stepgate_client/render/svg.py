"""Series and histograms as SVG, which needs no script."""

from __future__ import annotations

from stepgate_client.api.blocks import Block
from stepgate_client.render.charts import (
    bad_steps,
    finite_points,
    non_finite_note,
    peak_note,
    thinning_note,
    value_ranges,
)
from stepgate_client.render.markup import Content, Html, join, tag

COLORS = ("#2f6fdb", "#12998a", "#8b5cd6", "#c7861b", "#3aa3d0", "#6d8b2f", "#a3684a", "#7a8496")
"""No red: that is kept for faults."""
# The plotting area, and the margins that hold its labels, in pixels.
_WIDTH, _HEIGHT, _LEFT, _MARGIN = 480, 160, 64, 22
_GRID_LINES = 4
_BAD = "#d92d20"


def series(block: Block) -> Html:
    curves = [finite_points(one) for one in block.data]
    bad = sorted({step for one in block.data for step in bad_steps(one)})
    steps = [step for points in curves for step, _ in points] + bad or [0.0]
    first, last, ranges = min(steps), max(steps), value_ranges(block.data)
    shapes, legend = [], []
    for index, (one, points) in enumerate(zip(block.data, curves, strict=True)):
        color, (low, high) = COLORS[index % len(COLORS)], ranges[index]
        # The first point is given twice, so that a lone one still shows as a dot.
        path = " ".join(
            f"{_WIDTH * _share(step, first, last):.1f},"
            f"{_HEIGHT * (1 - _share(value, low, high)):.1f}"
            for step, value in points[:1] + points
        )
        stroke = {"stroke": color, "stroke_width": 1.5, "stroke_linecap": "round"}
        shapes.append(tag("polyline", points=path, fill="none", **stroke))
        swatch = tag("span", "■ ", style=f"color:{color}")
        own = f", on its own scale of {low:.4g} to {high:.4g}" * (ranges[index] != ranges[0])
        words = f"{one['name']} {peak_note(one)}{own} "
        legend.append(tag("span", swatch, words, tag("b.bad", non_finite_note(one))))
    places = {round(_WIDTH * _share(step, first, last)) for step in bad}
    shapes += [tag("circle", cx=x, cy=-6, r=2.5, fill=_BAD) for x in sorted(places)]
    chart = _chart(shapes, f"step {first:.0f}", f"step {last:.0f}", *(ranges or [(0, 0)])[0], ".4g")
    return join(chart, tag("div.legend", legend, thinning_note(block.data)))


def _share(value: float, low: float, high: float) -> float:
    return (value - low) / (high - low) if high > low else 0.5


def histogram(block: Block) -> Html:
    counts, edges = block.data["counts"], [float(edge) for edge in block.data["edges"]]
    most, width = max(counts), _WIDTH / len(counts)
    bars = [
        tag(
            "rect",
            x=f"{index * width:.1f}",
            y=f"{_HEIGHT * (1 - count / most):.1f}",
            width=f"{width * 0.92:.1f}",
            height=f"{_HEIGHT * count / most:.1f}",
            fill=COLORS[0],
        )
        for index, count in enumerate(counts)
    ]
    chart = _chart(bars, f"{edges[0]:.4g}", f"{edges[-1]:.4g}", 0, most, ",.0f")
    return join(chart, tag("div.legend", block.data["name"]))


def _chart(shapes: Content, left: str, right: str, low: float, high: float, form: str) -> Html:
    grid = []
    for line in range(_GRID_LINES + 1):
        share = line / _GRID_LINES
        y, value = _HEIGHT * (1 - share), low * (1 - share) + high * share
        grid.append(tag("path", d=f"M0 {y}H{_WIDTH}", stroke="gray", opacity=0.25))
        grid.append(tag("text", f"{value:{form}}", x=-6, y=y + 4, text_anchor="end"))
    below = _HEIGHT + _MARGIN - 5
    labels = [tag("text", left, y=below), tag("text", right, x=_WIDTH, y=below, text_anchor="end")]
    width, height = _LEFT + _WIDTH + _MARGIN, _HEIGHT + 2 * _MARGIN
    return tag(
        "svg",
        tag("g", grid, shapes, labels, transform=f"translate({_LEFT},{_MARGIN})"),
        viewBox=f"0 0 {width} {height}",
        width=width,
        role="img",
        font_size=11,
        fill="currentColor",
    )
