"""What the server remembers of a worker, in bounded memory."""

from array import array
from collections import deque
from collections.abc import Collection
from typing import Any

from stepgate_common.errors import StepgateError
from stepgate_common.history.run import RunRecord
from stepgate_common.transport.messages import copy_of
from stepgate_protos.v1.worker_pb2 import CollectiveLog, Sample, Summary

MAX_SAMPLES = 128
_STEPS_PER_JOB, _MOST_STEPS, _FEWEST_STEPS = 200_000, 4096, 128
_POINTS_PER_JOB, _MOST_POINTS, _FEWEST_POINTS = 400_000, 16_384, 256
_DETAIL_PER_JOB, _MOST_DETAIL, _LEAST_DETAIL = 2**24, 2**21, 2**13
RECORDED = 32
"""A recording's job is given this many times the room."""


class History(RunRecord):
    """The whole run, thinned, and beside it the last steps for the rules.

    Each worker has less room as its job has more workers.
    """

    def __init__(self, world_size: int, marks: Collection[int] = (), room: int = 1) -> None:
        points = max(_FEWEST_POINTS, min(_MOST_POINTS, _POINTS_PER_JOB // world_size))
        detail = max(_LEAST_DETAIL, min(_MOST_DETAIL, _DETAIL_PER_JOB // world_size))
        super().__init__(points * room, detail * room, marks)
        self.limit = max(_FEWEST_STEPS, min(_MOST_STEPS, _STEPS_PER_JOB // world_size))
        self.steps = array("Q")
        self.seconds = array("f")
        self.load_seconds = array("f")
        self.losses = array("f")
        self.samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        """The samples that the rules have yet to take."""
        self.collectives: deque[CollectiveLog] = deque(maxlen=MAX_SAMPLES)
        """Likewise, its collectives."""
        self.replica_group = ""
        """That of the latest sample. A rank with no replicas sends none."""

    def add(self, summary: Summary) -> None:
        columns: list[array[Any]] = [self.steps, self.seconds, self.load_seconds, self.losses]
        added: list[Any] = [summary.steps, summary.seconds, summary.load_seconds, summary.losses]
        if any(len(values) != len(summary.steps) for values in added):
            raise StepgateError("A summary's lists differ in length.")
        super().add(summary)
        for column, values in zip(columns, added, strict=True):
            column.fromlist(values[-self.limit :])
            del column[: -self.limit]
        if summary.HasField("collectives"):
            self.collectives.append(copy_of(summary.collectives))
        for sample in summary.samples[-MAX_SAMPLES:]:
            self.samples.append(copy_of(sample))
            self.replica_group = "" if sample.sharded else sample.replica_group
