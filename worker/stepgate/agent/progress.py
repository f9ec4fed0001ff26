"""Tell whether a worker is getting anywhere, and for which ranks it waits if it is not."""

import time
from collections.abc import Sequence

from stepgate.agent.activity import Activity
from stepgate.agent.interface import GroupCounts, ProcessGroups
from stepgate_protos.v1 import worker_pb2 as pb

LOOK_SECONDS = 0.75
"""The groups are read only after this long with no run, step or collective."""
MAX_GROUPS, MAX_PEERS = 32, 1024


class ProgressClock:
    """For the link's thread."""

    def __init__(self, activity: Activity, world_size: int) -> None:
        self.moved_at = time.monotonic()
        self.counts: Sequence[GroupCounts] = ()
        """The groups as last read; none if the worker has moved since."""
        self._activity, self._world_size = activity, world_size
        self._counters: tuple[int, ...] = ()
        self._inside = False
        self._moves = 0

    def update(self, step: int, groups: ProcessGroups | None, *, busy: bool, look: bool) -> None:
        """A worker that is `busy` with a hold or a replay is not idle."""
        now, activity = time.monotonic(), self._activity
        counters = (step, activity.run, activity.waits)
        if counters != self._counters:
            self._counters, self._moves, self.counts = counters, self._moves + 1, ()
            self.moved_at = now
        if busy or activity.in_collective != self._inside:
            self._inside, self.moved_at = activity.in_collective, now
        if groups is not None and (look or self.counts or now - self.moved_at >= LOOK_SECONDS):
            before = {group.name: group for group in self.counts}
            self.counts = groups.counts()
            pairs = [(before[new.name], new) for new in self.counts if new.name in before]
            self._moves += any(new.sequence > old.sequence for old, new in pairs)
            if any(new != old for old, new in pairs):
                self.moved_at = now

    def describe(self, status: pb.Status) -> None:
        activity, collective = self._activity, status.collective
        status.idle_seconds, status.moves = time.monotonic() - self.moved_at, self._moves
        unfinished = [group for group in self.counts if group.completed < group.issued]
        if activity.collective or unfinished:
            collective.name, collective.count = activity.collective, activity.collectives
            collective.inside = self._inside or bool(unfinished)
        peers = [group.ranks for group in unfinished]
        if self._inside and (not unfinished or activity.collective in ("send", "recv")):
            peers.append(list(activity.peers))
        elif unfinished and not (self._inside and activity.collective == "reduce_scatter"):
            # Gloo makes a reduce-scatter of all-reduces, and lists those.
            collective.name = unfinished[0].pending or activity.collective or "a collective"
        if all(peers):
            collective.ranks.extend(self._listed(sorted(set().union(*peers))))
        finished = [group for group in self.counts if group not in unfinished]
        for group in [*unfinished, *finished][:MAX_GROUPS]:
            ranks = self._listed(group.ranks) if group in unfinished else ()
            counts = {"issued": group.issued, "completed": group.completed}
            status.groups.add(name=group.name, pending=group.pending, ranks=ranks, **counts)

    def _listed(self, ranks: Sequence[int]) -> Sequence[int]:
        return ranks if len(ranks) < min(self._world_size, MAX_PEERS) else ()
