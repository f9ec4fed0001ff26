"""Measure the weights around an update, in a framework whose adapter has no better way."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from stepgate.agent.interface import LiveFrame
from stepgate_common.errors import NoValueError
from stepgate_common.frame import Array
from stepgate_protos.v1.history_pb2 import LayerSample

MAX_WEIGHTS = 8192
SAMPLED_ELEMENTS = 4096
"""An update ratio is that of this many of a weight's elements."""


def layer_sample(names: Sequence[str], figures: Mapping[str, Mapping[str, float]]) -> LayerSample:
    """`figures` has, for each figure, the values that are known, by weight."""
    sample = LayerSample(names=names)
    for figure, values in figures.items():
        if values:
            sample.figures.add(name=figure, values=[values.get(name, -1.0) for name in names])
    return sample


class FrameProbe:
    """It reads through the frame, so each figure is on the host at once."""

    def __init__(self, frame: LiveFrame) -> None:
        self._frame = frame
        self._names = list(frame.weight_names())[:MAX_WEIGHTS]
        self._before: dict[str, Array] = {}
        self._figures: dict[str, dict[str, float]] = {
            figure: {} for figure in ("norm", "grad_norm", "update_ratio")
        }

    def before_update(self, *, applied: bool) -> None:
        frame = self._frame
        self._figures["grad_norm"].update(frame.gradient_norms())
        for name in self._names:
            with suppress(NoValueError):
                stats = frame.summary(name)
                bad = math.nan if stats.nan else math.inf if stats.pos_inf + stats.neg_inf else 0
                self._figures["norm"][name] = stats.norm + bad
                if not applied:
                    self._before[name] = self._sample(name)

    def after_update(self) -> None:
        before, self._before = self._before, {}
        for name, old in before.items():
            with suppress(NoValueError), np.errstate(all="ignore"):
                new, size = self._sample(name), float(np.linalg.norm(old))
                if size and new.shape == old.shape:
                    self._figures["update_ratio"][name] = float(np.linalg.norm(new - old)) / size

    def result(self, *, wait: bool) -> LayerSample | None:
        return layer_sample(self._names, self._figures)

    def _sample(self, name: str) -> Array:
        return self._frame.sample_weight(name, SAMPLED_ELEMENTS).real.astype(np.float64)
