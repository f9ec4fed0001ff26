"""Rank the weights of one step by how far each is from its own past."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from stepgate_common.history.run import RunRecord
from stepgate_protos.v1.history_pb2 import LayerChange, LayerSample

FIGURES = ("norm", "grad_norm", "update_ratio")
PAST_SAMPLES = 5


class RankedLayer(NamedTuple):
    name: str
    figures: dict[str, float]
    """Those that are known."""
    change: LayerChange | None
    """Of the figure that is furthest from its past; None if it has no past."""


def figures_by_weight(sample: LayerSample) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = {name: {} for name in sample.names}
    for figure in sample.figures:
        for name, value in zip(sample.names, figure.values, strict=False):
            if not value < 0:
                found[name][figure.name] = value
    return found


def ranked_layers(record: RunRecord, step: int) -> list[RankedLayer]:
    """`step` is one that has a sample. What is not finite comes first."""
    earlier = record.layers.before(step, PAST_SAMPLES)
    past = [figures_by_weight(record.layer_sample(each)) for each in earlier]
    layers = [
        RankedLayer(name, figures, _change(name, figures, [each.get(name, {}) for each in past]))
        for name, figures in figures_by_weight(record.layer_sample(step)).items()
    ]
    return sorted(layers, key=lambda layer: -distance(layer.change) if layer.change else 0)


def distance(change: LayerChange) -> float:
    """Return by how many powers of e it rose or fell. A fall to 0 counts as a millionfold."""
    if not math.isfinite(change.value):
        return math.inf
    return abs(math.log(max(change.value / change.usual, 1e-6)))


def _change(
    name: str, now: dict[str, float], past: Sequence[dict[str, float]]
) -> LayerChange | None:
    changes = []
    for figure in FIGURES:
        known = [each[figure] for each in past if math.isfinite(each.get(figure, math.nan))]
        if figure in now and known and (usual := statistics.median_low(known)) > 0:
            changes.append(LayerChange(name=name, figure=figure, value=now[figure], usual=usual))
    return max(changes, key=distance, default=None)
