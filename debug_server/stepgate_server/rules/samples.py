"""Gather the samples that replicas took after the same step, so that they can be compared."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from stepgate_server.core.job import Job

MAX_OPEN_STEPS = 256
"""Past this, the oldest step is judged without the ranks that have yet to reach it."""
MAX_GROUPS = 10_000


@dataclass
class Round:
    """One replica group's fingerprints at one step, each with the ranks that gave it."""

    group: str
    step: int
    ranks: list[int] = field(default_factory=list)
    weights: dict[frozenset[tuple[str, int]], list[int]] = field(default_factory=dict)
    batches: dict[int, list[int]] = field(default_factory=dict)


class Rounds:
    """Takes each sample from its worker's history once."""

    def __init__(self) -> None:
        self.group_of: dict[int, str] = {}
        self._groups: set[str] = set()
        self._open: dict[int, dict[str, Round]] = defaultdict(dict)

    def take(self, job: Job) -> Iterator[Round]:
        """Yield, oldest first, the rounds of two ranks or more to which no rank can still add."""
        for worker in job.workers.values():
            samples = worker.history.samples
            while samples:
                sample = samples.popleft()
                group = sample.replica_group
                if group not in self._groups and len(self._groups) >= MAX_GROUPS:
                    continue
                self._groups.add(group)
                self.group_of[worker.rank] = group
                entry = self._open[sample.step].setdefault(group, Round(group, sample.step))
                entry.ranks.append(worker.rank)
                entry.weights.setdefault(frozenset(sample.weights.items()), []).append(worker.rank)
                if sample.HasField("batch"):
                    entry.batches.setdefault(sample.batch, []).append(worker.rank)
        # A sample is sent no later than the status that counts its step as done.
        reached = job.step if job.complete else 0
        for step in sorted(self._open):
            if step >= reached and not job.ended and len(self._open) <= MAX_OPEN_STEPS:
                break
            yield from (entry for entry in self._open.pop(step).values() if len(entry.ranks) > 1)
