"""A worker's recent steps, in bounded memory."""

from array import array
from collections import deque
from typing import Any, NamedTuple

from stepgate_common.errors import StepgateError
from stepgate_common.transport.messages import copy_of
from stepgate_protos.v1.worker_pb2 import Sample, Summary

MAX_WATCHED_TENSORS = 200
MAX_SAMPLES = 128
_STEPS_PER_JOB, _MOST_STEPS, _FEWEST_STEPS = 200_000, 4096, 128


class Point(NamedTuple):
    """A watched tensor at one step. A statistic is NaN when no element was finite."""

    step: int
    mean: float
    min: float
    max: float
    std: float
    norm: float
    zeros: float


STATISTICS = Point._fields[1:]


class History:
    """The last steps of one worker: fewer each as the job has more workers."""

    def __init__(self, world_size: int, most: int = _MOST_STEPS) -> None:
        self.limit = max(_FEWEST_STEPS, min(most, _STEPS_PER_JOB // world_size))
        self.steps = array("Q")
        self.seconds = array("f")
        self.load_seconds = array("f")
        self.losses = array("f")
        self.watched: dict[str, deque[Point]] = {}
        self.samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        """The samples that the rules have yet to take."""
        self.replica_group = ""
        """That of the latest sample. A rank with no replicas sends none."""

    def add(self, summary: Summary) -> None:
        columns: list[array[Any]] = [self.steps, self.seconds, self.load_seconds, self.losses]
        added: list[Any] = [summary.steps, summary.seconds, summary.load_seconds, summary.losses]
        if any(len(values) != len(summary.steps) for values in added):
            raise StepgateError("A summary's lists differ in length.")
        for column, values in zip(columns, added, strict=True):
            column.fromlist(values[-self.limit :])
            del column[: -self.limit]
        for watched in summary.watched:
            stats = watched.stats
            if stats.name in self.watched or len(self.watched) < MAX_WATCHED_TENSORS:
                numbers = (stats.mean, stats.min, stats.max, stats.std, stats.norm)
                if not stats.HasField("mean"):
                    numbers = (float("nan"),) * 5
                point = Point(watched.step, *numbers, stats.zeros / max(stats.count, 1))
                self.watched.setdefault(stats.name, deque(maxlen=self.limit)).append(point)
        for sample in summary.samples[-MAX_SAMPLES:]:
            self.samples.append(copy_of(sample))
            self.replica_group = sample.replica_group
