"""The gate: whether a worker may go on, and the waiting when it may not.

Gate n stands before step n. One lock guards the directive, the step count and the stop, so the
link thread always reports a state that is true under the directive that it names.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable

from stepgate_protos.v1.inspect_pb2 import Query
from stepgate_protos.v1.worker_pb2 import (
    PLACE_GATE,
    REASON_GATE,
    REASON_GOAL,
    Directive,
    Status,
    Stop,
)

MAX_QUERIES = 256
_TICK_SECONDS = 0.5


class Gate:
    """One worker's place among the gates, and the mailbox of its held thread."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.directive = Directive()
        self.step = 0
        self.stop: Stop | None = None
        self._changed = threading.Condition(self.lock)
        self._hold_at: float = math.inf
        self._at_gate = True
        self._stops = 0
        self._stop_goal = 0
        self._mailbox: deque[Query] = deque()

    def apply(self, directive: Directive) -> None:
        with self.lock:
            self.directive = directive
            self._hold_at = directive.hold_at if directive.HasField("hold_at") else math.inf
            self._changed.notify_all()

    def report(self) -> Status:
        """Return the part of a status that the server's pause depends on."""
        with self.lock:
            return Status(
                seq=self.directive.seq,
                next_gate=self.step + (not self._at_gate),
                stop=self.stop if self._holds() else None,
            )

    def reach(self, steps: int, stopping: bool = False) -> bool:
        """Count `steps` more as done, and pass the gate if it is open and no stop is wanted.

        On False the worker stands at the gate, and must `enter` a stop.
        """
        with self.lock:
            self.step += steps
            self._at_gate = stopping or self.step >= self._hold_at
            return not self._at_gate

    def enter(self, stop: Stop, goal: int = 0) -> None:
        """Begin a stop. One that a goal caused lasts only as long as that goal does."""
        with self.lock:
            self._stops += 1
            stop.number = self._stops
            self.stop, self._stop_goal = stop, goal

    def try_leave(self) -> bool:
        """End the stop, if nothing holds it any more."""
        with self.lock:
            if self._holds():
                return False
            self.stop, self._at_gate = None, False
            return True

    def post(self, query: Query) -> bool:
        """Hand a query to the held thread. Return False if it is not held at that stop."""
        with self.lock:
            held = self.stop is not None and query.stop in (0, self.stop.number)
            if not held or len(self._mailbox) >= MAX_QUERIES:
                return False
            self._mailbox.append(query)
            self._changed.notify_all()
            return True

    def wait(self, serve: Callable[[Query], None], tick: Callable[[float], None]) -> None:
        """Block until released, serving queries. `tick` hears how long the hold has lasted."""
        began = time.monotonic()
        try:
            while True:
                with self.lock:
                    if not self._mailbox:
                        if self.try_leave():
                            return
                        self._changed.wait(_TICK_SECONDS)
                    query = self._mailbox.popleft() if self._mailbox else None
                if query is not None:
                    serve(query)
                tick(time.monotonic() - began)
        finally:  # Ctrl-C in a held script must leave the gate usable.
            with self.lock:
                self.stop, self._at_gate = None, False
                self._mailbox.clear()

    def _holds(self) -> bool:
        stop, directive = self.stop, self.directive
        if stop is None or not directive.seq or directive.abort:
            return False
        if stop.place == PLACE_GATE and self.step >= self._hold_at:
            return True
        if stop.reason == REASON_GATE or stop.number <= directive.released:
            return False
        return stop.reason != REASON_GOAL or self._stop_goal == directive.goal.id
