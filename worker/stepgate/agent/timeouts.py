"""Keep a job's collectives from timing out during a hold, and only then.

A collective takes its timeout as it begins. So one from before a hold limits how long that may
last, and one from during a hold would never time out, if that were not done here.
"""

import math
import os
import threading
import time

from stepgate.agent.activity import Activity
from stepgate.agent.interface import ProcessGroups
from stepgate.agent.log import warn
from stepgate.agent.progress import ProgressClock
from stepgate_common.control.gate import CUT_OFF_SECONDS, USABLE_SHARE
from stepgate_protos.v1 import worker_pb2 as pb

SPARE_SECONDS = 0.5


class Timeouts:
    def __init__(self, activity: Activity, clock: ProgressClock) -> None:
        self.groups: ProcessGroups | None = None
        self.extended = False
        self._activity, self._clock = activity, clock
        self._lock = threading.Lock()
        self._held, self._held_at = False, -math.inf
        self._through_step = -1
        self._cut_off = False
        self._changed_at = 0.0
        """When the worker last moved, before the timeouts were last changed."""
        self._waits_before = -1
        self._sequences_before: dict[str, int] = {}

    def follow(self, step: int, held: bool | None = None) -> None:
        """`held` says whether some rank may be held, if there is news of that."""
        with self._lock:
            if self._held or held:
                self._held_at = time.monotonic()
            self._held = self._held if held is None else held
            wanted = self._held or step <= self._through_step
            if self.groups is None or not (wanted or self.extended):
                return
            self.groups.extend_timeouts(wanted)
            if wanted != self.extended:
                self.extended, self._changed_at = wanted, self._clock.moved_at
                self._waits_before = self._activity.waits
                self._sequences_before = self.groups.sequences()

    def keep_through(self, step: int, *, cut_off: bool = False) -> None:
        """Leave them extended until a step is over, since a peer may be held in it unannounced."""
        self._through_step, self._cut_off = step, cut_off
        self._held_at = time.monotonic()

    def restore(self) -> None:
        """Give the job its own timeouts back for good."""
        with self._lock:
            groups, self.groups, self.extended = self.groups, None, False
        if groups is not None:
            groups.extend_timeouts(False)

    def describe(self, status: pb.Status, *, linked: bool) -> None:
        groups = self.groups
        if groups is None or not (own := groups.timeouts()):
            return
        now, status.timeout_seconds = time.monotonic(), min(own)
        older = self._waits_since_before_change()
        own = [each.timeout for each in self._clock.counts if each.waits_at and each.timeout] or own
        if self.extended and (older or self._waits_unextended(groups, status)):
            since = self._changed_at if older else self._clock.moved_at
            status.hold_seconds_left = USABLE_SHARE * min(own) - SPARE_SECONDS - (now - since)
        if not self._held and status.collective.inside and (self.extended or older):
            allowed = max(own) + CUT_OFF_SECONDS * (self._cut_off and not linked)
            if now - max(self._held_at, self._clock.moved_at) > allowed:
                warn(
                    f"{status.collective.name} began during a hold, and has since outlasted the "
                    f"process group's timeout of {max(own):g} s. The process ends, as it would "
                    "under NCCL's watchdog."
                )
                os.abort()

    def _waits_since_before_change(self) -> bool:
        activity, before = self._activity, self._sequences_before
        if unfinished := [group for group in self._clock.counts if group.waits_at]:
            return any(group.waits_at <= before.get(group.name, 0) for group in unfinished)
        return activity.in_collective and activity.waits <= self._waits_before

    def _waits_unextended(self, groups: ProcessGroups, status: pb.Status) -> bool:
        moved = groups.sequences() != self._sequences_before
        return not status.HasField("stop") and groups.may_wait_unextended(moved=moved)
