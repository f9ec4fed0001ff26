"""One rank's whole run: its curves, and the batches and layer samples of some of its steps."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

from stepgate_common.errors import StepgateError
from stepgate_common.history.curve import Curve
from stepgate_common.history.details import Details
from stepgate_protos.v1 import history_pb2 as pb
from stepgate_protos.v1.worker_pb2 import Summary

STATISTICS = ("mean", "min", "max", "std", "norm", "zeros")
MAX_FIGURES = 128
MAX_WATCHED_TENSORS = 200
MAX_NAME = 1024
MAX_DETAIL_BYTES = 2**20
"""No batch or layer sample is larger."""

Key = tuple[str, str]
"""A curve's name, and its statistic if it is a watched tensor's."""


def curves_in(summary: Summary) -> Iterator[tuple[Key, Sequence[int], Sequence[float]]]:
    """Yield every figure that a summary has, without the steps at which it is unknown."""
    steps = summary.steps[:]
    columns = summary.losses, summary.seconds, summary.load_seconds
    for name, column in zip(("loss", "step_time", "load_time"), columns, strict=True):
        values, known = column[:], steps
        if len(values) == len(steps) and math.isnan(sum(values)):
            real = set(summary.nan_steps) if name == "loss" else ()
            pairs = [(n, v) for n, v in zip(steps, values, strict=True) if v == v or n in real]
            known, values = [n for n, _ in pairs], [v for _, v in pairs]
        if values:
            yield (name, ""), known, values
    for curve in summary.curves:
        yield (curve.name, curve.statistic), curve.steps[:] or steps, curve.values[:]
    for watched in summary.watched:
        stats = watched.stats
        finite = stats.HasField("mean")
        for name in STATISTICS[:-1]:
            yield (stats.name, name), [watched.step], [getattr(stats, name) if finite else math.nan]
        yield (stats.name, "zeros"), [watched.step], [stats.zeros / max(stats.count, 1)]


class RunRecord:
    """`points` bounds each curve, and `detail_bytes` the batches, and the layer samples again."""

    def __init__(self, points: int, detail_bytes: int, marks: Collection[int] = ()) -> None:
        self.marks = marks
        """The steps around which detail stays. Its owner may add to it."""
        self.curves: dict[Key, Curve] = {}
        self.batches = Details(detail_bytes, spread=False)
        self.layers = Details(detail_bytes, spread=True)
        self._points = points
        self._counts = [0, 0]
        self._names: dict[int, tuple[str, ...]] = {}

    def add(self, summary: Summary) -> None:
        """A step that comes again replaces the earlier. Raises StepgateError if malformed."""
        for key, steps, values in curves_in(summary):
            if len(steps) != len(values):
                raise StepgateError("A summary's lists differ in length.")
            if (curve := self.curves.get(key) or self._new_curve(key)) is not None:
                for start, end in _rising(steps):
                    curve.extend(steps[start:end], values[start:end], self.marks)
        for each in summary.curves:
            if each.thinned_before and (curve := self.curves.get((each.name, each.statistic))):
                curve.stretch = max(curve.stretch, min(each.stretch, 2**53))
                curve.thinned_before = max(curve.thinned_before, each.thinned_before)
        for batch in summary.batches:
            if len(data := batch.SerializeToString()) <= MAX_DETAIL_BYTES:
                self.batches.add(batch.step, data, self.marks)
        for sample in summary.layers:
            if sample.ByteSize() <= MAX_DETAIL_BYTES:
                self._add_layers(sample)

    def curve(self, name: str, statistic: str = "") -> Curve | None:
        return self.curves.get((name, statistic))

    def batch(self, step: int) -> pb.Batch | None:
        data = self.batches.by_step.get(step)
        return None if data is None else pb.Batch.FromString(data)

    def layer_sample(self, step: int) -> pb.LayerSample:
        """`step` is one of `layers`."""
        sample = pb.LayerSample.FromString(self.layers.by_step[step])
        sample.names.extend(self._names.get(step, ()))
        return sample

    def as_summary(self) -> Summary:
        """Return all of it, in the form that `add` takes."""
        summary = Summary(layers=map(self.layer_sample, self.layers.by_step))
        summary.batches.extend(map(pb.Batch.FromString, self.batches.by_step.values()))
        for (name, statistic), curve in self.curves.items():
            if curve.steps:
                added = summary.curves.add(name=name, statistic=statistic, stretch=curve.stretch)
                added.steps.extend(curve.steps)
                added.values.extend(curve.values)
                added.thinned_before = curve.thinned_before
        return summary

    def _new_curve(self, key: Key) -> Curve | None:
        watched = bool(key[1])
        most = MAX_WATCHED_TENSORS * len(STATISTICS) if watched else MAX_FIGURES
        if self._counts[watched] >= most or max(map(len, key)) > MAX_NAME:
            return None
        self._counts[watched] += 1
        curve = self.curves[key] = Curve(self._points // (4 if watched else 1))
        return curve

    def _add_layers(self, sample: pb.LayerSample) -> None:
        """The names are most of a sample, and nearly all samples of all ranks share them."""
        names = _shared(tuple(sample.names))
        bare = pb.LayerSample()
        bare.CopyFrom(sample)
        if names == next(reversed(self._names.values()), names):
            bare.ClearField("names")
            self._names[sample.step] = names
        else:
            self._names.pop(sample.step, None)
        self.layers.add(sample.step, bare.SerializeToString(), self.marks)
        if len(self._names) > len(self.layers.by_step):
            self._names = {n: each for n, each in self._names.items() if n in self.layers.by_step}


@lru_cache(maxsize=64)
def _shared(names: tuple[str, ...]) -> tuple[str, ...]:
    return names


def _rising(steps: Sequence[int]) -> Iterable[tuple[int, int]]:
    """Cut a list wherever it goes back or repeats, as after `set_step`."""
    backs = [place + 1 for place, (a, b) in enumerate(pairwise(steps)) if b <= a]
    return pairwise([0, *backs, len(steps)]) if steps else ()
