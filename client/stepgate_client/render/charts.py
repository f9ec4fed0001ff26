"""Series and histograms for a terminal."""

from __future__ import annotations

import math
import threading
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import groupby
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
_BAD_MARKER, _BAD_LEVEL = "!", 1.15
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


def bad_steps(series: Mapping[str, Any]) -> list[float]:
    """The steps at which it is a NaN or an Inf."""
    points = zip(series["steps"], series["values"], strict=True)
    return [float(step) for step, value in points if value is not None and not _is_finite(value)]


def peak_note(series: Mapping[str, Any]) -> str:
    peak = series.get("peak")
    return f"peak {float(peak['value']):.6g} at step {int(peak['step'])}" if peak else ""


def thinning_note(data: Sequence[Mapping[str, Any]]) -> str:
    thinned = [one["thinned"] for one in data if one.get("thinned")]
    if not thinned:
        return ""
    before, stretch = (max(int(each[key]) for each in thinned) for key in ("before", "stretch"))
    return f"Before step {before}, this shows the lowest and the highest of each {stretch:,} steps."


def value_ranges(data: Sequence[Mapping[str, Any]]) -> list[tuple[float, float]]:
    """The lowest and the highest value that each line's scale must hold."""
    scales: dict[object, list[float]] = {}
    for one in data:
        scales.setdefault(one.get("scale"), []).extend(value for _, value in finite_points(one))
    ranges = {key: (min(v, default=0.0), max(v, default=0.0)) for key, v in scales.items()}
    return [ranges[one.get("scale")] for one in data]


def series(block: Block, screen: Screen) -> Lines:
    curves, ranges = [finite_points(one) for one in block.data], value_ranges(block.data)
    bad = sorted({step for one in block.data for step in bad_steps(one)})
    if any(curves) or bad:
        yield from _plot(curves, ranges, bad, screen)
    for index, (one, points) in enumerate(zip(block.data, curves, strict=True)):
        legend = Text(one_line(one["name"]))
        if points:
            legend.append(f"  {points[-1][1]:.6g} at step {points[-1][0]:.0f}", FAINT)
        if note := peak_note(one):
            legend.append(f"  {note}")
        if ranges[index] != ranges[0]:
            legend.append("  on its own scale, {:.4g} to {:.4g}".format(*ranges[index]), FAINT)
        if note := non_finite_note(one):
            legend.append(f"  {_BAD_MARKER} {note}", BAD)
        marker = "■" if screen.color else _MARKERS[index % len(_MARKERS)]
        yield labelled(f"{marker} ", legend, _COLORS[index % len(_COLORS)])
    if note := thinning_note(block.data):
        yield labelled("", Text(f"{note} `--steps A:B` looks closer.", FAINT))


def _plot(
    curves: list[list[tuple[float, float]]],
    ranges: list[tuple[float, float]],
    bad: list[float],
    screen: Screen,
) -> Lines:
    """The axis is the first line's. What is not finite is marked in a row above it."""
    import plotext

    steps = [step for points in curves for step, _ in points] + bad
    step_ticks = sorted({round(tick) for tick in _ticks(min(steps), max(steps))})
    # plotext writes every digit of a huge or tiny number, so it is given values from 0 to 1.
    low, high = ranges[0]
    labels = {(tick - low) / ((high - low) or 1): f"{tick:.4g}" for tick in _ticks(low, high)}
    labels = (labels if curves[0] else {}) | ({_BAD_LEVEL: "NaN/Inf"} if bad else {})
    with _PLOTEXT_LOCK:
        plotext.clear_figure()
        plotext.limit_size(False, False)
        plotext.plot_size(_width(screen), PLOT_HEIGHT)
        plotext.theme("clear")
        for index, (points, (low, high)) in enumerate(zip(curves, ranges, strict=True)):
            for run in _unbroken(points, bad):
                plotext.plot(
                    [step for step, _ in run],
                    [(value - low) / ((high - low) or 1) for _, value in run],
                    marker="braille" if screen.color else _MARKERS[index % len(_MARKERS)],
                    color=_COLORS[index % len(_COLORS)],
                )
        if bad:
            plotext.scatter(bad, [_BAD_LEVEL] * len(bad), marker=_BAD_MARKER, color="red")
            plotext.ylim(0, _BAD_LEVEL)
        plotext.xticks(step_ticks, [str(tick) for tick in step_ticks])
        plotext.yticks(list(labels), list(labels.values()))
        drawing = plotext.build()
    yield from (line for line in Text.from_ansi(drawing).split() if line.plain.strip())


def _unbroken(
    points: list[tuple[float, float]], bad: list[float]
) -> list[list[tuple[float, float]]]:
    """No line is drawn across a step that is not finite."""
    return [list(run) for _, run in groupby(points, lambda point: bisect_left(bad, point[0]))]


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
