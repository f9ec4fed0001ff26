"""The waiting at a gate, and the queries that a held thread answers meanwhile."""

import threading
import time
from collections import deque
from collections.abc import Callable

from stepgate_common.control.gate import GateState
from stepgate_protos.v1.inspect_pb2 import Query
from stepgate_protos.v1.worker_pb2 import Directive

MAX_QUERIES = 256
_TICK_SECONDS = 0.5


class Gate(GateState):
    """One worker's place among the gates, and the mailbox of its held thread."""

    def __init__(self) -> None:
        super().__init__()
        self._changed = threading.Condition(self.lock)
        self._mailbox: deque[Query] = deque()

    def apply(self, directive: Directive) -> None:
        with self.lock:
            super().apply(directive)
            self._changed.notify_all()

    def wait_for_peers(self, seconds: float) -> None:
        """After a release, wait for word that every rank has had it."""
        with self.lock:
            seq = self.directive.seq
            self._changed.wait_for(
                lambda: not self.directive.held or self.directive.seq != seq, seconds
            )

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
