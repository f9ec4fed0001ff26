"""A rank that keeps its replicas waiting, because it is much slower at loading data."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from stepgate_common.wording import agree
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.worker import Worker
from stepgate_server.rules.facts import Facts
from stepgate_server.rules.registry import Kind, Severity, rule

KIND = Kind(
    "straggler",
    Severity.WASTEFUL,
    "one replica is persistently much slower at loading data",
    blames="the slow one",
    order=30,
)
WARM_UP_STEPS = 2
WINDOW, SHORTEST_WINDOW = 24, 9
"""The steps judged at a time, and the fewest that will do in a job that has ended."""
TIMES_SLOWER = 3.0
LEAST_SECONDS = 0.01
LEAST_SHARE_OF_STEP = 0.25
LEAST_SHARE_OF_BATCHES = 0.4
"""Below a half, because a loader with two processes delivers its late batches in pairs."""
LASTING_STEPS = 200
"""A slow period that has ended counts if it was this long, or half of the job."""
_FIX = (
    "Compare this rank's input with the others': where its shard is stored, the size of its "
    "examples, its loader's processes, and what else runs on {host}."
)


@dataclass
class _SlowPeriod:
    """A stretch of steps in which one rank was slow."""

    first: int
    last: int
    seconds: float = 0.0
    usual: float = 0.0
    peers: Sequence[int] = ()
    going_on: bool = True


@rule(KIND)
class Stragglers:
    def __init__(self) -> None:
        self._periods: dict[int, _SlowPeriod] = {}
        self._judged_at = 0

    def __call__(self, facts: Facts) -> list[Finding]:
        job, step = facts.job, facts.job.step
        if step >= self._judged_at + (1 if job.ended else WINDOW // 3):
            self._judged_at = step
            groups: dict[str, list[Worker]] = defaultdict(list)
            for rank, group in facts.replica_groups.items():
                groups[group].append(job.workers[rank])
            for workers in groups.values():
                self._judge(workers, step, SHORTEST_WINDOW if job.ended else WINDOW)
        slow = {
            rank: period
            for rank, period in self._periods.items()
            if _counts(period, job.steps_seen)
        }
        if not slow:
            return []
        rank = max(slow, key=lambda rank: slow[rank].seconds)
        finding = _describe(job.workers[rank], slow.pop(rank))
        if slow:
            finding.message += f" Less so, {agree(slow, 'is', 'are')} slow too."
        return [finding]

    def _judge(self, workers: list[Worker], step: int, fewest: int) -> None:
        loads = {w.rank: load for w in workers if len(load := _recent_loads(w)) >= fewest}
        if len(loads) < 2:
            return
        usual = statistics.median_low(map(statistics.fmean, loads.values()))
        for worker in workers:
            if worker.rank not in loads:
                continue
            load, period = loads[worker.rank], self._periods.get(worker.rank)
            if not _is_slow(worker, load, usual):
                if period:
                    period.going_on = False
                continue
            if period is None or not (period.going_on or _counts(period, worker.steps_done)):
                period = self._periods[worker.rank] = _SlowPeriod(
                    worker.history.steps[-len(load)], step
                )
            period.last, period.going_on = step, True
            period.seconds, period.usual = statistics.fmean(load), usual
            period.peers = [rank for rank in loads if rank != worker.rank]


def _counts(period: _SlowPeriod, steps_done: int) -> bool:
    return period.going_on or period.last - period.first >= min(LASTING_STEPS, steps_done / 2)


def _recent_loads(worker: Worker) -> list[float]:
    history = worker.history
    recent = zip(history.steps[-WINDOW:], history.load_seconds[-WINDOW:], strict=True)
    warm = worker.status.position.first_step + WARM_UP_STEPS
    return [seconds for step, seconds in recent if step >= warm and math.isfinite(seconds)]


def _is_slow(worker: Worker, load: list[float], usual: float) -> bool:
    """Slow in every third of the window and in many of its batches, by enough to matter."""
    bar = max(usual * TIMES_SLOWER, usual + LEAST_SECONDS)
    third = len(load) // 3
    parts = (load[:third], load[third:-third], load[-third:])
    if min(map(statistics.fmean, parts)) < bar:
        return False
    step_seconds = statistics.fmean(worker.history.seconds[-len(load) :])
    return (
        sum(seconds >= bar for seconds in load) >= LEAST_SHARE_OF_BATCHES * len(load)
        and statistics.fmean(load) - usual >= LEAST_SHARE_OF_STEP * step_seconds
    )


def _describe(worker: Worker, period: _SlowPeriod) -> Finding:
    return Finding(
        kind="straggler",
        rank=worker.rank,
        step=period.first,
        phase="input",
        subject="data loading",
        message=(
            f"Rank {worker.rank} takes {period.seconds * 1000:,.1f} ms to load a step's data, "
            f"where its replicas take {period.usual * 1000:,.1f} ms."
        ),
        evidence="observed",
        fix=_FIX.format(host=worker.hello.host),
        consequences=[f"{agree(period.peers, 'waits', 'wait')} for it in every step"],
    )
