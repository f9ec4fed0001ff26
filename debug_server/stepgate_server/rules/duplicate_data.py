"""Replicas that train on the same batches.

A batch that never changes proves nothing: it may be synthetic, or only a mask may have been seen.
"""

from dataclasses import dataclass, field

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job
from stepgate_server.rules.reports import agree, sentence
from stepgate_server.rules.samples import Round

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
    camps: list[set[int]]
    """The sets of ranks that have shared every batch since `step`."""
    from_the_start: bool
    rounds: int = 0
    batches: set[int] = field(default_factory=set)

    def is_proof(self, ended: bool) -> bool:
        if not self.from_the_start:
            return len(self.batches) >= ROUNDS
        return self.rounds >= (ROUNDS_IN_A_SHORT_JOB if ended else ROUNDS) and len(self.batches) > 1


class Duplicates:
    def __init__(self) -> None:
        self._streaks: dict[str, _Streak | None] = {}
        self._proven: _Streak | None = None

    def see(self, entry: Round) -> None:
        if self._proven or sum(map(len, entry.batches.values())) < 2:
            return
        batch_of = {rank: batch for batch, ranks in entry.batches.items() for rank in ranks}
        streak = self._streaks.get(entry.group)
        if streak:
            streak.camps = [part for camp in streak.camps for part in _sharing(camp, batch_of)]
        if not streak or not streak.camps:
            camps = _sharing(set(batch_of), batch_of)
            streak = _Streak(entry.step, camps, entry.group not in self._streaks) if camps else None
        self._streaks[entry.group] = streak
        if streak:
            streak.rounds += 1
            streak.batches.add(batch_of[min(streak.camps[0])])
            if streak.is_proof(ended=False):
                self._proven = streak

    def find(self, job: Job) -> list[Finding]:
        unfinished = (each for each in self._streaks.values() if each and each.is_proof(job.ended))
        if (streak := self._proven or next(unfinished, None)) is None:
            return []
        most, *others = sorted(streak.camps, key=len, reverse=True)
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
    camps: dict[int, set[int]] = {}
    for rank in ranks & batch_of.keys():
        camps.setdefault(batch_of[rank], set()).add(rank)
    return [camp for camp in camps.values() if len(camp) > 1]
