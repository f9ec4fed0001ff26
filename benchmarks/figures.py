"""Interleaved measurement, and the figures that come of it."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

SETS, _STUDENTS_T = 8, 2.365
"""How many sets of processes a step time is taken from, and the 95% quantile for that many."""


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str = "×"
    spread: tuple[float, float] | None = None
    most: float | None = None
    least: float | None = None

    def row(self) -> str:
        spread = " to ".join(map(_number, self.spread or ()))
        target = ""
        if self.most is not None:
            target = f"≤ {self.most:g}{self.unit}" + ", **missed**" * (self.value > self.most)
        if self.least is not None:
            target = f"≥ {self.least:g}{self.unit}" + ", **missed**" * (self.value < self.least)
        return f"| {self.name} | {_number(self.value)}{self.unit} | {spread} | {target} |"


def _number(value: float) -> str:
    if 0.9 < value < 1.2:
        return f"{value:.3f}"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def ratio(
    name: str, over: Sequence[float], under: Sequence[float], **target: float | None
) -> Figure:
    """The ratio of two medians, with the quartiles of the round-by-round ratios."""
    low, _, high = statistics.quantiles([a / b for a, b in zip(over, under, strict=False)])
    value = statistics.median(over) / statistics.median(under)
    return Figure(name, value, "×", (low, high), **target)


def turn_ratio(
    name: str, over: Sequence[float], under: Sequence[float], **target: float | None
) -> Figure:
    """The median of the turn-by-turn ratios, with its 95% interval from their order alone."""
    ratios = sorted(a / b for a, b in zip(over, under, strict=True))
    outside = max(0, math.floor((len(ratios) - 1.96 * math.sqrt(len(ratios))) / 2) - 1)
    return Figure(
        name, statistics.median(ratios), "×", (ratios[outside], ratios[~outside]), **target
    )


def set_ratio(
    name: str,
    sets: Sequence[Mapping[str, Sequence[float]]],
    over: str,
    under: str,
    **target: float | None,
) -> Figure:
    """The mean of each set's median ratio, with its 95% interval from how the sets differ."""
    medians = [turn_ratio(name, times[over], times[under]).value for times in sets]
    mean, error = statistics.mean(medians), statistics.stdev(medians) / math.sqrt(SETS)
    return Figure(
        name, mean, "×", (mean - _STUDENTS_T * error, mean + _STUDENTS_T * error), **target
    )


def interleave(
    contenders: Mapping[str, Callable[[], float]], rounds: int
) -> dict[str, list[float]]:
    """Measure each contender once a round, in an order that changes."""
    order, rng = list(contenders), random.Random(0)
    results: dict[str, list[float]] = {name: [] for name in order}
    for _ in range(rounds):
        rng.shuffle(order)
        for name in order:
            results[name].append(contenders[name]())
    return results


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began
