"""What a worker has yet to tell the server. Adding to it never waits, and it never grows."""

import threading
import time
from collections import deque
from typing import TypeVar

from stepgate_common.transport.bounds import MAX_FINDING_BYTES, cut_to
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.inspect_pb2 import Answer
from stepgate_protos.v1.worker_pb2 import LinkRequest, Sample, Watched

MAX_STEPS = 8192
MAX_WATCHED = 4096
MAX_SAMPLES = 64
MAX_FINDINGS = 50
MAX_ANSWERS = 32
_Item = TypeVar("_Item")


class Outbox:
    """Summaries may be dropped, and are counted. Findings are kept, and sent on every stream."""

    def __init__(self) -> None:
        self.dropped = 0
        self._steps: deque[tuple[int, float, float, float]] = deque(maxlen=MAX_STEPS)
        self._watched: deque[Watched] = deque(maxlen=MAX_WATCHED)
        self._samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self._answers: deque[Answer] = deque(maxlen=MAX_ANSWERS)
        self._lock = threading.Lock()
        self._findings: dict[int, Finding] = {}
        self._unsent: set[int] = set()
        self._last_id = 0

    def add_step(self, step: int, seconds: float, load_seconds: float, loss: float) -> None:
        if len(self._steps) == MAX_STEPS:
            self.dropped += 1
        self._steps.append((step, seconds, load_seconds, loss))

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
                # The first findings hold the root cause, so a handled or a late one makes room.
                handled = (old.id for old in self._findings.values() if old.handled)
                del self._findings[next(handled, max(self._findings))]
            self._findings[finding.id] = finding
            self._unsent.add(finding.id)

    def resend_findings(self) -> None:
        with self._lock:
            self._unsent = set(self._findings)

    def drain(self, message: LinkRequest) -> None:
        """Move all that is waiting into `message`. Other threads may be adding meanwhile."""
        if steps := _take(self._steps):
            numbers, seconds, load_seconds, losses = zip(*steps, strict=True)
            message.summary.steps.extend(numbers)
            message.summary.seconds.extend(seconds)
            message.summary.load_seconds.extend(load_seconds)
            message.summary.losses.extend(losses)
        if self._watched or self._samples:
            message.summary.watched.extend(_take(self._watched))
            message.summary.samples.extend(_take(self._samples))
        message.answers.extend(_take(self._answers))
        with self._lock:
            message.findings.extend(f for f in self._findings.values() if f.id in self._unsent)
            self._unsent.clear()


def _take(queue: deque[_Item]) -> list[_Item]:
    return [queue.popleft() for _ in range(len(queue))]
