"""Find the curves that a name stands for, and make rows of them."""

import math
from collections.abc import Collection
from typing import NamedTuple

from stepgate_common.history.curve import Curve
from stepgate_common.history.layers import figures_by_weight
from stepgate_common.inspection.display import tidy
from stepgate_common.language.patterns import compile_glob
from stepgate_server.commands.blocks import Row
from stepgate_server.core.history import History
from stepgate_server.core.job import Job
from stepgate_server.core.worker import Worker

MAX_SERIES = 8
MAX_POINTS = 16_384
"""A longer line is thinned for drawing, with its extremes kept."""
_MAX_SAMPLES = 1024
_UNTHINNED = 2**40


class Steps(NamedTuple):
    """Both ends are included."""

    first: float = 0
    last: float = math.inf


def curves_of(job: Job, worker: Worker, name: str, statistic: str) -> dict[str, Curve]:
    """Put before each curve the steps of earlier attempts that a restart did not make again."""
    curves = _named(worker.history, name, statistic)
    for histories in reversed(job.earlier):
        older = _named(histories[worker.rank], name, statistic) if worker.rank in histories else {}
        for label, old in older.items():
            later = curves.get(label)
            both = curves[label] = old.between(
                0, later.steps[0] - 1 if later else math.inf, _UNTHINNED
            )
            if later is not None:
                both.extend(later.steps, later.values, ())
                both.thinned_before = max(both.thinned_before, later.thinned_before)
                both.stretch = max(both.stretch, later.stretch)
    return curves


def figure_names(history: History) -> list[str]:
    return [name for name, statistic in history.curves if not statistic]


def watched_names(history: History) -> list[str]:
    return list(dict.fromkeys(name for name, statistic in history.curves if statistic))


def is_sharded(history: History) -> bool:
    return any(history.layer_sample(step).sharded for step in history.layers.before(math.inf, 1))


def series_row(
    name: str, whole: Curve, steps: Steps, marks: Collection[int], points: int = MAX_POINTS
) -> Row | None:
    """Return None if it has none of those steps."""
    curve = whole.between(*steps, points, marks)
    if not curve.steps:
        return None
    peak, thinned = curve.peak(), {"before": curve.thinned_before, "stretch": curve.stretch}
    return {
        "name": name,
        "steps": list(curve.steps),
        "values": [tidy(value) for value in curve.values],
        "peak": peak and {"step": peak[0], "value": tidy(peak[1])},
        "thinned": thinned if curve.thinned_before and curve.stretch > 1 else None,
    }


def _named(history: History, name: str, statistic: str) -> dict[str, Curve]:
    """A figure's name comes first, then a watched tensor's, then a weight's."""
    for spelling in (name, name.lower().replace("-", "_")):
        if (curve := history.curve(spelling)) is not None and curve.steps:
            return {spelling: curve}
    globs = [compile_glob(glob) for glob in (name, f"{name}:*", f"*/{name}:*")]
    found = {
        f"{label} {of}".strip(): curve
        for (label, of), curve in history.curves.items()
        if of in ("", statistic) and curve.steps and any(glob(label) for glob in globs)
    }
    return found or _of_layers(history, name)


def _of_layers(history: History, name: str) -> dict[str, Curve]:
    """Such as `fc.weight`, `fc.weight.grad`, `fc.weight.update_ratio` or `fc.weight.exp_avg`."""
    steps = sorted(history.layers.by_step)
    if not steps:
        return {}
    globs = [compile_glob(glob) for glob in (name, f"{name}:*")]
    head, _, tail = name.rpartition(".")
    last = history.layer_sample(steps[-1])
    figure, weights = "norm", [each for each in last.names if any(glob(each) for glob in globs)]
    if not weights and head:
        globs = [compile_glob(glob) for glob in (head, f"{head}:*")]
        figure = "grad_norm" if tail == "grad" else tail
        weights = [each for each in last.names if any(glob(each) for glob in globs)]
    curves: dict[str, Curve] = {}
    wanted = {*steps[:: -(-len(steps) // _MAX_SAMPLES)], *set(steps).intersection(history.marks)}
    for step in sorted(wanted) if weights else ():
        figures = figures_by_weight(history.layer_sample(step))
        for weight in weights[:MAX_SERIES]:
            if (value := figures.get(weight, {}).get(figure)) is not None:
                label = f"{weight} {figure}" + " norm" * (
                    figure not in ("norm", "grad_norm", "update_ratio")
                )
                curves.setdefault(label, Curve(_UNTHINNED)).extend([step], [value], ())
    return curves
