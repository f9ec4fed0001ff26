"""Snapshots of faulty runs that the job went on from, kept until the server has recorded them."""

import threading
from collections import Counter

from stepgate_common.inspection.inspector import Inspector
from stepgate_common.inspection.snapshot import capture
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.inspect_pb2 import Answer, Snapshot, SnapshotQuery

MAX_KEPT = 2
MAX_CAPTURES = 8
"""A script that catches the same error at every step must not pay for a snapshot each time."""
MAX_BYTES = 2**26


class Evidence:
    def __init__(self) -> None:
        self._kept: dict[int, Snapshot] = {}
        self._captures = Counter[bool]()
        self._changed = threading.Condition()

    def keep(
        self, finding: Finding, inspector: Inspector, max_bytes: int, run: int, epoch: int | None
    ) -> None:
        """Capture a numbered finding's run. If that fails, the finding still stands."""
        self._captures[finding.warning] += 1  # Warnings never use up a later fault's turn.
        if self._captures[finding.warning] > MAX_CAPTURES:
            return
        try:
            snapshot = capture(inspector, min(max_bytes, MAX_BYTES), finding)
        except Exception:
            return
        snapshot.MergeFrom(Snapshot(run=run, epoch=epoch))
        with self._changed:
            if len(self._kept) == MAX_KEPT:
                del self._kept[min(self._kept)]
            self._kept[finding.id], finding.kept = snapshot, True

    def answer(self, query: SnapshotQuery) -> Answer:
        with self._changed:
            if query.received:
                self._kept.pop(query.finding, None)
                self._changed.notify_all()
                return Answer()
            if query.finding not in self._kept:
                return Answer(error="The worker no longer has that run.")
            return Answer(snapshot=self._kept[query.finding])

    def wait_until_fetched(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._kept, seconds)
