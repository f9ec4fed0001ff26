"""The gate: whether a worker may go on under a directive.

Gate n stands before step n. One lock guards the directive, the step count and the stop, so a
status is always true under the directive that it names.
"""

import math
import threading

from stepgate_protos.v1.worker_pb2 import (
    PLACE_GATE,
    REASON_GATE,
    REASON_GOAL,
    Directive,
    Status,
    Stop,
)

CUT_OFF_SECONDS = 1800.0
"""How long a hold outlasts the link to one of its ranks, which waits for its peers meanwhile."""
HANG_SECONDS = 60.0
"""The default of `--hang-after`."""
DEATH_SECONDS = 4.0
"""How long word of a lost worker's death may take to come from its monitor."""
USABLE_SHARE = 0.75
"""How much of a running timeout a hold may take. The rest lets the held rank catch up."""
MAX_STEP = 2**53


class GateState:
    """One worker's place among the gates. Nothing here waits."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.directive = Directive()
        self.step = 0
        self.first_step = 0
        self.stop: Stop | None = None
        self._hold_at: float = math.inf
        self._at_gate = True
        self._stops = 0

    def apply(self, directive: Directive) -> None:
        with self.lock:
            self.directive = directive
            self._hold_at = directive.hold_at if directive.HasField("hold_at") else math.inf

    def count_from(self, first_step: int) -> None:
        """Number the steps as if that many had been complete when the process began."""
        with self.lock:
            self.step += first_step - self.first_step
            self.first_step = first_step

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

    def enter(self, stop: Stop) -> None:
        """Begin a stop. One that a goal caused lasts only as long as that goal does."""
        with self.lock:
            self._stops += 1
            stop.number = self._stops
            self.stop = stop

    def try_leave(self) -> bool:
        """End the stop, if nothing holds it any more."""
        with self.lock:
            if self._holds():
                return False
            self.stop, self._at_gate = None, False
            return True

    def _holds(self) -> bool:
        stop, directive = self.stop, self.directive
        if stop is None or not directive.seq or directive.abort:
            return False
        if stop.place == PLACE_GATE and self.step >= self._hold_at:
            return True
        if stop.reason == REASON_GATE or stop.number <= directive.released:
            return False
        return stop.reason != REASON_GOAL or stop.goal == directive.goal.id
