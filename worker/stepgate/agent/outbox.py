"""What a worker has yet to tell the server. Adding to it never waits, and it never grows."""

import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from stepgate.agent.collective_log import CollectiveWriter
from stepgate.agent.interface import MicroBatch
from stepgate_common.findings import least_needed
from stepgate_common.history.rows import rows_to_proto
from stepgate_common.transport.bounds import MAX_FINDING_BYTES, cut_to
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.history_pb2 import Batch, LayerSample
from stepgate_protos.v1.inspect_pb2 import Answer
from stepgate_protos.v1.worker_pb2 import LinkRequest, Sample, Summary, Watched

MAX_STEPS = 8192
MAX_BATCHES, MAX_ROWS_IN_A_STEP, MAX_BATCH_BYTES = 2048, 8192, 2**21
MAX_LAYER_SAMPLES = 24
MAX_WATCHED = 4096
MAX_SAMPLES = 64
MAX_FINDINGS = 50
MAX_ANSWERS = 32
_Item = TypeVar("_Item")
_Step = tuple[int, float, float, float | None, Mapping[str, float]]


class Outbox:
    """Summaries may be dropped, and are counted. Findings are kept, and sent on every stream."""

    def __init__(self) -> None:
        self.dropped = 0
        self.collectives = CollectiveWriter()
        self._steps: deque[_Step] = deque(maxlen=MAX_STEPS)
        self._figures: deque[tuple[int, Mapping[str, float]]] = deque(maxlen=MAX_STEPS)
        self._batches: deque[tuple[int, Sequence[MicroBatch]]] = deque(maxlen=MAX_BATCHES)
        self._layers: deque[LayerSample] = deque(maxlen=MAX_LAYER_SAMPLES)
        self._watched: deque[Watched] = deque(maxlen=MAX_WATCHED)
        self._samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self._answers: deque[Answer] = deque(maxlen=MAX_ANSWERS)
        self._lock = threading.Lock()
        self._findings: dict[int, Finding] = {}
        self._unsent: set[int] = set()
        self._last_id = 0

    def add_step(
        self,
        step: int,
        seconds: float,
        load_seconds: float,
        loss: float | None,
        figures: Mapping[str, float],
    ) -> None:
        if len(self._steps) == MAX_STEPS:
            self.dropped += 1
        self._steps.append((step, seconds, load_seconds, loss, figures))

    def add_batch(self, step: int, batches: Sequence[MicroBatch]) -> None:
        if batches:
            self._batches.append((step, batches))

    def add_figures(self, step: int, figures: Mapping[str, float]) -> None:
        if len(self._figures) == MAX_STEPS:
            self.dropped += 1
        self._figures.append((step, figures))

    def add_layers(self, sample: LayerSample) -> None:
        self._layers.append(sample)

    def add_watched(self, watched: Watched) -> None:
        if len(self._watched) == MAX_WATCHED:
            self.dropped += 1
        self._watched.append(watched)

    def add_sample(self, sample: Sample) -> None:
        self._samples.append(sample)

    def add_answer(self, answer: Answer) -> None:
        self._answers.append(answer)

    def number(self, finding: Finding) -> None:
        with self._lock:
            if not finding.id:
                self._last_id += 1
                finding.id, finding.time = self._last_id, time.time()

    def add_finding(self, finding: Finding) -> None:
        """Number a new finding and queue it, or queue a changed one again."""
        cut_to(finding, MAX_FINDING_BYTES)  # All are resent in one message, which has a limit.
        self.number(finding)
        with self._lock:
            if finding.id not in self._findings and len(self._findings) == MAX_FINDINGS:
                del self._findings[least_needed(self._findings)]
            self._findings[finding.id] = finding
            self._unsent.add(finding.id)

    def resend_findings(self) -> None:
        self.collectives.described = set()
        with self._lock:
            self._unsent = set(self._findings)

    def drain(self, message: LinkRequest) -> None:
        """Move all that is waiting into `message`. Other threads may be adding meanwhile."""
        if steps := _take(self._steps):
            _add_steps(message.summary, steps)
        if self._figures:
            _add_curves(message.summary, _take(self._figures))
        if self._batches:
            _add_batches(message.summary, _take(self._batches))
        if self.collectives.has_news:
            self.collectives.drain(message.summary.collectives)
        if self._layers:
            _add_layers(message.summary, _take(self._layers))
        if self._watched or self._samples:
            message.summary.watched.extend(_take(self._watched))
            message.summary.samples.extend(_take(self._samples))
        message.answers.extend(_take(self._answers))
        with self._lock:
            message.findings.extend(f for f in self._findings.values() if f.id in self._unsent)
            self._unsent.clear()


def _add_steps(summary: Summary, steps: list[_Step]) -> None:
    numbers, seconds, load_seconds, losses, figures = zip(*steps, strict=True)
    summary.steps.extend(numbers)
    summary.seconds.extend(seconds)
    summary.load_seconds.extend(load_seconds)
    summary.losses.extend([math.nan if loss is None else loss for loss in losses])
    summary.nan_steps.extend([n for n, loss in zip(numbers, losses, strict=True) if loss != loss])
    _add_curves(summary, zip(numbers, figures, strict=True))
    for curve in summary.curves:
        if len(curve.steps) == len(numbers):
            curve.ClearField("steps")


def _add_curves(summary: Summary, points: Iterable[tuple[int, Mapping[str, float]]]) -> None:
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for step, figures in points:
        for name, value in figures.items():
            curves[name][step] = value
    for name, values in curves.items():
        summary.curves.add(name=name, steps=list(values), values=list(values.values()))


def batch_to_proto(step: int, parts: Sequence[MicroBatch]) -> Batch:
    batch, limit = Batch(step=step), max(4, MAX_ROWS_IN_A_STEP // len(parts))
    for part in parts[:MAX_ROWS_IN_A_STEP]:
        rows = None if part.rows is None else rows_to_proto(part.rows, limit)
        shares = part.shares[: len(rows.indices or rows.names)] if rows and part.shares else None
        batch.micro_batches.add(rows=rows, loss=part.loss, shares=shares)
    return batch


def _add_batches(summary: Summary, batches: list[tuple[int, Sequence[MicroBatch]]]) -> None:
    room = MAX_BATCH_BYTES
    for step, parts in batches:
        summary.batches.append(batch := batch_to_proto(step, parts))
        if (room := room - batch.ByteSize()) < 0:
            return


def _add_layers(summary: Summary, samples: list[LayerSample]) -> None:
    room = MAX_BATCH_BYTES
    for sample in samples:
        if (room := room - sample.ByteSize()) >= 0:
            summary.layers.append(sample)


def _take(queue: deque[_Item]) -> list[_Item]:
    return [queue.popleft() for _ in range(len(queue))]
