"""Tell from sampled stacks whether a job has stopped, and which rank the others wait for."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from stepgate_client.api.report import Examined, Report
from stepgate_client.stacks.processes import LOADER, OutsideJob, identify_ranks, python_processes
from stepgate_client.stacks.sampling import Sampled, profile, sample
from stepgate_common.errors import StepgateError
from stepgate_common.inspection.display import finding_row, stack_row
from stepgate_common.wording import agree, name_ranks, sentence
from stepgate_protos.v1.finding_pb2 import Finding, Location, RankStack

MAX_FRAMES = 12
IDLE, SPINNING = 0.02, 0.8
"""A thread that waits either sleeps or spins. One whose share lies between these works."""
MOST_WAKES, MOST_IN_BACKGROUND = 2, 0.2
"""Past either, a sleeping thread may be waiting for steps that other threads or a device run."""
_COLLECTIVES = re.compile(
    r"torch/distributed/(distributed_c10d|_functional_collectives|rendezvous)|deepspeed/comm/"
    r"|horovod/|multihost_utils|stepgate/graph/distributed/"
)
_WRAPPERS = re.compile(r"torch/nn/parallel/distributed|torch/distributed/(fsdp|pipelining|tensor)")
_MPI = re.compile(r"\.((?:all)?(?:reduce|gather)|alltoall|barrier|bcast|scatter|recv)\(", re.I)
_SYNCS = re.compile(r"\.(wait|item|cpu|tolist|synchronize|block_until_ready)\(\)")


@dataclass(frozen=True)
class StackReport(Report):
    stacks: list[dict[str, Any]] = field(default_factory=list)
    moved: bool = True

    @property
    def headline(self) -> str:
        return "the job hangs" if self.findings else "no hang was seen"


def diagnose(pid: int, seconds: float) -> StackReport:
    """Watch the job of a process for that long. Raises StepgateError if it cannot be read."""
    job = identify_ranks(sample(python_processes(pid), seconds))
    if not job.ranks:
        raise StepgateError(" ".join([f"No rank was found under process {pid}.", *job.notes]))
    profile([each for each in job.ranks.values() if _may_move_unseen(each)], seconds)
    finding = _hang(job, seconds)
    moved = any(_has_moved(job, rank) for rank in job.ranks)
    if not moved and finding is None:
        job.notes.append(
            "No rank left its line, but each may be computing. Watch for longer with --seconds, "
            "or see whether the job's log grows."
        )
    if missing := _missing(job):
        job.notes.append(sentence(f"{agree(missing, 'is', 'are')} on another machine, or gone"))
    first = [finding.rank] if finding and finding.HasField("rank") else []
    groups: dict[bytes, RankStack] = {}
    for rank in dict.fromkeys([*first, *sorted(job.ranks)]):
        for stack in [*map(_loader_stack, _stuck_loaders(job, rank)), _stack(job.ranks[rank])]:
            groups.setdefault(stack.SerializeToString(), stack).ranks.append(rank)
    stacks = list(groups.values())
    if finding is not None:
        finding.stacks.extend(stacks)
    return StackReport(
        f"was watched from outside for {seconds:g} s",
        Examined(jobs=1, ranks=len(job.ranks), unseen=job.notes),
        [finding_row(finding)] if finding else [],
        stacks=list(map(stack_row, stacks)),
        moved=moved,
    )


def _missing(job: OutsideJob) -> list[int]:
    return [rank for rank in range(min(job.size, 10**6)) if rank not in job.ranks]


def _stack(sampled: Sampled) -> RankStack:
    """A forked loader worker has its parent's frames too, which are not its own."""
    own = list(takewhile(lambda at: LOADER not in at.file, sampled.stack))
    inner = list(takewhile(lambda at: not at.is_users, own))
    named = [at.function for at in inner if "wrapper" not in at.function and "<" not in at.function]
    shown = [at for at in own if at.is_users] or own
    frames = [
        Location(file=at.file, line=at.line, function=at.function, text=sampled.text_of(at))
        for at in shown[:MAX_FRAMES]
    ]
    return RankStack(calling=named[-1] if named and inner != own else "", frames=frames)


def _loader_stack(sampled: Sampled) -> RankStack:
    (stack := _stack(sampled)).process = f"loader worker (pid {sampled.process.pid})"
    return stack


def _awaited_loaders(job: OutsideJob, rank: int) -> list[Sampled]:
    """Return the rank's loader workers, if it waits for a batch."""
    return job.loaders[rank] if job.ranks[rank].has("torch/utils/data/dataloader.py") else []


def _stuck_loaders(job: OutsideJob, rank: int) -> list[Sampled]:
    """Return those that stand in the dataset's code."""
    return [e for e in _awaited_loaders(job, rank) if e.has("_utils/fetch.py") and not e.moved]


def _waits_in(sampled: Sampled) -> tuple[int, str]:
    """Say how surely a rank waits for others, from 0 to 2, and in what."""
    inner = list(takewhile(lambda at: not at.is_users, sampled.stack))
    if found := [at for at in inner if _COLLECTIVES.search(at.file)]:
        return 2, found[-1].function
    text = "" if inner or not sampled.stack else sampled.text_of(sampled.stack[0])
    if call := _MPI.search(text):
        return 2, call[1]
    if inner and (_WRAPPERS.search(inner[0].file) or "torch/autograd/" in inner[0].file):
        return 1, "backward" if "autograd" in inner[0].file else inner[0].function
    call = _SYNCS.search(text)
    return (1, f"{call[1]}()") if call else (0, "")


def _may_move_unseen(sampled: Sampled) -> bool:
    """A healthy rank can spend nearly all its time on one line, such as an all-reduce."""
    woke_in_a_wait = bool(sampled.wakes and _waits_in(sampled)[0])
    return not sampled.moved and (sampled.busy >= IDLE or woke_in_a_wait)


def _has_moved(job: OutsideJob, rank: int) -> bool:
    """Using the processor is no sign of progress: an endless loop does that too."""
    watched = [job.ranks[rank], *_awaited_loaders(job, rank)]
    return any(each.moved for each in watched) and not _stuck_loaders(job, rank)


def _is_still(job: OutsideJob, rank: int) -> bool:
    sampled = job.ranks[rank]
    if _has_moved(job, rank):
        return False
    if _awaited_loaders(job, rank):
        return sampled.busy < IDLE and bool(_stuck_loaders(job, rank))
    return sampled.busy < IDLE or (sampled.busy > SPINNING and bool(_waits_in(sampled)[0]))


def _is_idle(sampled: Sampled) -> bool:
    quiet = sampled.wakes <= MOST_WAKES and sampled.others_busy < MOST_IN_BACKGROUND
    return sampled.busy < IDLE and quiet


def _hang(job: OutsideJob, seconds: float) -> Finding | None:
    still = [rank for rank in sorted(job.ranks) if _is_still(job, rank)]
    waits = {rank: _waits_in(job.ranks[rank]) for rank in still}
    waiting = [rank for rank in still if waits[rank][0]]
    idle = [rank for rank in still if _stuck_loaders(job, rank) or _is_idle(job.ranks[rank])]
    # Backward on a processor looks like a wait that spins, so that needs a rank that stands idle.
    evident = idle or any(waits[rank][0] == 2 for rank in still)
    if not evident or (not waiting and len(idle) < len(job.ranks)):
        return None
    finding = Finding(kind="hang", evidence="observed")
    absent = [rank for rank in (*still, *sorted(job.ranks)) if rank not in waiting]
    absent = sorted(dict.fromkeys(absent), key=lambda rank: not _stuck_loaders(job, rank))
    if not absent:
        absent = _odd_ones(job, waiting)
        waiting = [rank for rank in waiting if rank not in absent]
    names: dict[str, list[int]] = {}
    for rank in waiting:
        names.setdefault(waits[rank][1], []).append(rank)
    finding.consequences.extend(f"{agree(r, 'waits', 'wait')} in {n}" for n, r in names.items())
    finding.subject = next(iter(names), "")
    shown = (absent or waiting)[0]
    stack = [*map(_loader_stack, _stuck_loaders(job, shown)), _stack(job.ranks[shown])][0]
    for at in stack.frames[:1]:
        finding.location.CopyFrom(at)
    if not absent:
        _blame_nobody(finding, job, seconds, apart=len(_places(job, waiting)) > 1)
        return finding
    if waiting or len(absent) == 1:
        finding.rank = shown
    doing = "is stuck" if shown in still else "is busy"
    doing = f"is in {waits[shown][1]} instead" if waits.get(shown, (0,))[0] else doing
    doing = f"waits for a batch from {stack.process}, which is stuck" if stack.process else doing
    if waiting:
        at = next(iter(_stack(job.ranks[waiting[0]]).frames), Location())
        place = f"{finding.subject} ({os.path.basename(at.file)}:{at.line})"
        finding.message = f"For {seconds:g} s rank {shown} did not arrive at {place}: it {doing}."
        if absent[1:]:
            finding.message += " " + sentence(f"{name_ranks(absent[1:])} did not arrive either")
    else:
        finding.message = sentence(
            f"{name_ranks(absent)} did not move in {seconds:g} s: "
            f"{f'rank {shown}' if absent[1:] else 'it'} {doing}"
        )
    finding.fix = (
        "See what that line waits for. If it may only be slow, watch for longer with --seconds. "
        "Under `stepgate run`, `locals` shows its variables."
    )
    return finding


def _places(job: OutsideJob, ranks: list[int]) -> list[list[int]]:
    """Group ranks by where they are, the smallest group first."""
    groups: dict[bytes, list[int]] = {}
    for rank in ranks:
        groups.setdefault(_stack(job.ranks[rank]).SerializeToString(), []).append(rank)
    return sorted(groups.values(), key=len)


def _odd_ones(job: OutsideJob, waiting: list[int]) -> list[int]:
    """Where all wait, a few that wait elsewhere are to blame, unless some ranks are not seen."""
    groups = _places(job, waiting)
    is_clear = len(groups) > 1 and len(groups[0]) < len(groups[1]) and not _missing(job)
    return groups[0] if is_clear else []


def _blame_nobody(finding: Finding, job: OutsideJob, seconds: float, *, apart: bool) -> None:
    where = "in different places" if apart else f"in {finding.subject}"
    finding.message = f"For {seconds:g} s every rank here has waited {where}."
    if missing := _missing(job):
        finding.fix = f"Look at {name_ranks(missing)}: run this on their machines, if they live."
    else:
        finding.fix = (
            "Every rank must enter the same collectives in the same order, with the same sizes. "
            "If they do, check the network and the devices."
        )
