"""Series and histograms for a terminal."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from typing import Any

from rich.text import Text

from stepgate_client.api.blocks import Block
from stepgate_client.render.layouts import BAD, FAINT, NAME, Lines, Screen, labelled
from stepgate_client.render.values import one_line

DEFAULT_WIDTH = 80
MAX_WIDTH = 120
MIN_WIDTH = 20
PLOT_HEIGHT = 14
_COLORS = ("cyan", "magenta", "green", "blue", "red", "white")
_MARKERS = "*+ox#@"
# plotext draws on one figure for the whole process.
_PLOTEXT_LOCK = threading.Lock()


def finite_points(series: Mapping[str, Any]) -> list[tuple[float, float]]:
    points = zip(series["steps"], series["values"], strict=True)
    return [(float(step), float(value)) for step, value in points if _is_finite(value)]


def _is_finite(value: Any) -> bool:
    return value is not None and math.isfinite(float(value))


def non_finite_note(series: Mapping[str, Any]) -> str:
    """Words for the values that a plot cannot draw; empty if there are none."""
    points = zip(series["steps"], series["values"], strict=True)
    bad = [(step, value) for step, value in points if value is not None and not _is_finite(value)]
    if not bad:
        return ""
    more = f", and not finite at {len(bad) - 1} more" if len(bad) > 1 else ""
    return one_line(f"{bad[0][1]} at step {bad[0][0]}{more}")


def _width(screen: Screen) -> int:
    return max(MIN_WIDTH, min(screen.width or DEFAULT_WIDTH, MAX_WIDTH))


def series(block: Block, screen: Screen) -> Lines:
    curves = [finite_points(one) for one in block.data]
    if any(curves):
        yield from _plot(curves, screen)
    for index, (one, points) in enumerate(zip(block.data, curves, strict=True)):
        legend = Text(one_line(one["name"]))
        if points:
            legend.append(f"  {points[-1][1]:.6g} at step {points[-1][0]:.0f}", FAINT)
        if note := non_finite_note(one):
            legend.append(f"  {note}", BAD)
        marker = "■" if screen.color else _MARKERS[index % len(_MARKERS)]
        yield labelled(f"{marker} ", legend, _COLORS[index % len(_COLORS)])


def _plot(curves: list[list[tuple[float, float]]], screen: Screen) -> Lines:
    import plotext

    steps = [step for points in curves for step, _ in points]
    values = [value for points in curves for _, value in points]
    step_ticks = sorted({round(tick) for tick in _ticks(min(steps), max(steps))})
    # plotext writes every digit of a huge or tiny number, so it is given values from 0 to 1.
    low, high = min(values), max(values)
    span = (high - low) or 1.0
    value_ticks = sorted(set(_ticks(low, high)))
    with _PLOTEXT_LOCK:
        plotext.clear_figure()
        plotext.limit_size(False, False)
        plotext.plot_size(_width(screen), PLOT_HEIGHT)
        plotext.theme("clear")
        for index, points in enumerate(curves):
            if points:
                plotext.plot(
                    [step for step, _ in points],
                    [(value - low) / span for _, value in points],
                    marker="braille" if screen.color else _MARKERS[index % len(_MARKERS)],
                    color=_COLORS[index % len(_COLORS)],
                )
        plotext.xticks(step_ticks, [str(tick) for tick in step_ticks])
        plotext.yticks(
            [(tick - low) / span for tick in value_ticks], [f"{tick:.4g}" for tick in value_ticks]
        )
        drawing = plotext.build()
    yield from (line for line in Text.from_ansi(drawing).split() if line.plain.strip())


def _ticks(low: float, high: float) -> list[float]:
    return [low + (high - low) * quarter / 4 for quarter in range(5)]


def histogram(block: Block, screen: Screen) -> Lines:
    data = block.data
    if not block.title:
        yield Text(one_line(data["name"]), "bold")
    edges = [f"{float(edge):.4g}" for edge in data["edges"]]
    counts = data["counts"]
    edge_width = max(map(len, edges), default=0)
    most = max(counts, default=0)
    for index, count in enumerate(counts):
        label = f"{edges[index]:>{edge_width}} to {edges[index + 1]:>{edge_width}}"
        label += f"  {count:>{len(str(most))}d} "
        room = max(1, min(_width(screen), DEFAULT_WIDTH) - len(label))
        yield Text.assemble(label, ("█" * math.ceil(room * count / (most or 1)), NAME))
