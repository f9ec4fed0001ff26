"""Replicas that train on the same batches.

A batch that never changes proves nothing: it may be synthetic, or only a mask may have been seen.
"""

from dataclasses import dataclass, field

from stepgate_common.wording import agree, sentence
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job
from stepgate_server.rules.facts import Facts
from stepgate_server.rules.registry import Kind, Severity, rule
from stepgate_server.rules.samples import Round

KIND = Kind(
    "duplicate_data",
    Severity.WASTEFUL,
    "replicas train on the same batches",
    order=20,
)
ROUNDS = 8
"""How many samples in a row must match. Small data sets make a few match by chance."""
ROUNDS_IN_A_SHORT_JOB = 4
_FIX = (
    "Give each rank its own share of the data: use a DistributedSampler with the global rank, "
    "shard the data set, or add the rank to the seed that draws the batches."
)


@dataclass
class _Streak:
    step: int
    groups: list[set[int]]
    """The sets of ranks that have shared every batch since `step`."""
    from_the_start: bool
    rounds: int = 0
    batches: set[int] = field(default_factory=set)

    def is_proof(self, ended: bool) -> bool:
        if not self.from_the_start:
            return len(self.batches) >= ROUNDS
        return self.rounds >= (ROUNDS_IN_A_SHORT_JOB if ended else ROUNDS) and len(self.batches) > 1


@rule(KIND)
class Duplicates:
    def __init__(self) -> None:
        self._streaks: dict[str, _Streak | None] = {}
        self._proven: _Streak | None = None

    def __call__(self, facts: Facts) -> list[Finding]:
        for entry in facts.rounds:
            self._see(entry)
        return self._find(facts.job)

    def _see(self, entry: Round) -> None:
        if self._proven or sum(map(len, entry.batches.values())) < 2:
            return
        batch_of = {rank: batch for batch, ranks in entry.batches.items() for rank in ranks}
        streak = self._streaks.get(entry.group)
        if streak:
            streak.groups = [part for alike in streak.groups for part in _sharing(alike, batch_of)]
        if not streak or not streak.groups:
            groups = _sharing(set(batch_of), batch_of)
            streak = (
                _Streak(entry.step, groups, entry.group not in self._streaks) if groups else None
            )
        self._streaks[entry.group] = streak
        if streak:
            streak.rounds += 1
            streak.batches.add(batch_of[min(streak.groups[0])])
            if streak.is_proof(ended=False):
                self._proven = streak

    def _find(self, job: Job) -> list[Finding]:
        unfinished = (each for each in self._streaks.values() if each and each.is_proof(job.ended))
        if (streak := self._proven or next(unfinished, None)) is None:
            return []
        most, *others = sorted(streak.groups, key=len, reverse=True)
        message = sentence(
            f"{agree(most, '', 'train')} on the same batches: they matched in all "
            f"{streak.rounds} samples from step {streak.step} on"
        )
        if others:
            message += f" So do {len(others)} more set{'s' * (len(others) > 1)} of ranks."
        return [
            Finding(
                kind="duplicate_data",
                step=streak.step,
                phase="input",
                subject="batches",
                message=message,
                evidence="observed",
                fix=_FIX,
            )
        ]


def _sharing(ranks: set[int], batch_of: dict[int, int]) -> list[set[int]]:
    """Return the sets of two or more of these ranks that got one batch."""
    groups: dict[int, set[int]] = {}
    for rank in ranks & batch_of.keys():
        groups.setdefault(batch_of[rank], set()).add(rank)
    return [alike for alike in groups.values() if len(alike) > 1]
