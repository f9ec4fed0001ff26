"""Agree with the other ranks, through the server, on who replays a step together."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stepgate_protos.v1.inspect_pb2 import ReplayRoster
from stepgate_protos.v1.worker_pb2 import ReplayRequest

ROSTER_SECONDS = 40.0
"""Longer than the server waits for the slowest rank."""
_LOOK_SECONDS = 0.25


class JointReplays:
    """The training thread asks and waits; the link sends the request and brings the answer."""

    def __init__(self, wake: Callable[[], None], linked: Callable[[], bool]) -> None:
        self.request: ReplayRequest | None = None
        self.running = False
        """Whether a replay is under way. The time that it takes is no stall."""
        self.last_round = 0
        self._wake, self._linked = wake, linked
        self._asked = 0
        self._roster = ReplayRoster()
        self._answered = threading.Event()

    @contextmanager
    def replaying(self) -> Iterator[None]:
        before, self.running = self.running, True
        try:
            yield
        finally:
            self.running = before

    def gather(self, step: int, micro_batch: int | None) -> ReplayRoster | None:
        """Return who replays this step now; None if the server cannot say."""
        self._asked += 1
        self._answered.clear()
        self.request = ReplayRequest(number=self._asked, step=step, micro_batch=micro_batch)
        self._wake()
        try:
            for _ in range(round(ROSTER_SECONDS / _LOOK_SECONDS)):
                if self._answered.wait(_LOOK_SECONDS):
                    return self._roster
                if not self._linked():
                    break
            return None
        finally:
            self.request = None

    def hear(self, roster: ReplayRoster) -> None:
        if roster.request == self._asked:
            self._roster, self.last_round = roster, roster.round
            self._answered.set()
