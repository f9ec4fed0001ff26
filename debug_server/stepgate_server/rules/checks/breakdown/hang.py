"""A job that has stopped moving: who is stuck, where, and who waits for it."""

import posixpath
from collections import defaultdict

from stepgate_common.wording import agree, name_ranks, sentence
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.inspect_pb2 import Stacks
from stepgate_server.core.job import Job
from stepgate_server.rules.errors import Errors
from stepgate_server.rules.registry import Kind, Severity
from stepgate_server.rules.stalls.stacks import MAX_KEPT_STACKS, StackSamples
from stepgate_server.rules.stalls.tracking import Stall

KIND = Kind(
    "hang",
    Severity.HARMFUL,
    "the job has stopped moving",
    blames="the one that the others wait for",
    order=40,
    as_effect="the job hung at step {step}",
    breakdown=True,
)

_SAME_COLLECTIVES = (
    "Every rank must enter the same collectives in the same order. Give all ranks the same number "
    "of batches, and keep collectives out of branches that depend on the rank or on its data."
)
_ELSEWHERE = (
    "See what that line waits for: `locals --rank {rank}`. If the work is only slow, "
    "raise --hang-after."
)
_IN_LOADER = (
    "See what that line of the dataset waits for. A lock or a connection that was made before the "
    "workers were forked is a common cause; num_workers=0 tells whether it is this one."
)
_LEFT_EARLY = (
    "Give all ranks the same number of batches, and make them decide together when to stop."
)
_NEVER_CAME = "Read that rank's output: it is stuck or has failed, or it runs with no debugger."
_NO_CULPRIT = (
    "Check the network and the devices, and that every rank passes the same sizes and dtypes."
)
_EXCUSED = "If that is expected, nothing needs doing. This goes away when the job moves again."


def behind_errors(job: Job, errors: Errors) -> Stall | None:
    """Find whom the ranks with broken collectives waited for, where no stall was seen first."""
    failed = sorted(errors.ranks)
    count = min(job.workers[rank].status.collective.count for rank in failed)
    step = errors.of_peers[0].step
    absent = [
        worker
        for worker in job.workers.values()
        if worker.rank not in failed
        and worker.status.position.step <= step
        and (worker.status.collective.count < count or not worker.status.collective.inside)
    ]
    absent.sort(key=lambda w: (not w.status.done, w.status.collective.inside, w.rank))
    finished = [worker.rank for worker in absent if worker.status.done]
    unseen = [rank for rank in range(job.world_size) if rank not in job.workers]
    ranks = finished or unseen or [worker.rank for worker in absent]
    return Stall(failed, ranks) if ranks else None


def describe(job: Job, stall: Stall, seen: StackSamples, errors: Errors) -> Finding:
    """A stall that has an excuse gives a warning."""
    rank = (stall.absent or stall.waiting)[0]
    finding = Finding(kind="hang", evidence="observed", stacks=seen.grouped(stall.absent))
    stacks = seen.stacks.get(rank, Stacks())
    finding.step = (job.workers.get(rank) or job.workers[stall.waiting[0]]).status.position.step
    if rank in stall.silent and stall.waiting:
        finding.step = max(finding.step, job.workers[stall.waiting[0]].status.position.step)
    for at in (stacks.loader.frames or stacks.training)[:1]:
        finding.location.CopyFrom(at)
    if stall.absent and (stall.waiting or len(stall.absent) == 1):
        finding.rank = rank
    if not stall.waiting:
        state, finding.fix = _state(job, rank, "", stacks, errors)
        finding.subject = stacks.loader.process or stacks.calling
        finding.message = sentence(
            f"{agree(stall.absent, 'has', 'have')} made no progress for {stall.seconds:,.0f} s: "
            f"{'it' if len(stall.absent) == 1 else f'rank {rank}'} {state}"
        )
    else:
        _describe_wait(job, stall, seen, errors, finding)
    if stall.excuse and not (stall.declared or errors.of_peers):
        finding.warning, finding.fix = True, _EXCUSED
        finding.message += f" It seems to be {stall.excuse}, so this is no hang yet."
    return finding


def _describe_wait(
    job: Job, stall: Stall, seen: StackSamples, errors: Errors, into: Finding
) -> None:
    names: dict[str, list[int]] = defaultdict(list)
    for rank in stall.waiting:
        names[job.workers[rank].status.collective.name or "a collective"].append(rank)
    into.subject = collective = next(iter(names))
    place = _place(seen, stall.waiting[0])
    if stall.apart:
        places = [
            f"{name_ranks(ranks)} in {job.workers[ranks[0]].status.collective.name or 'one'}"
            + _place(seen, ranks[0])
            for ranks in stall.apart[:MAX_KEPT_STACKS]
        ]
        places += ["..."] * (len(stall.apart) > MAX_KEPT_STACKS)
        into.fix = _SAME_COLLECTIVES
        into.message = (
            "The ranks wait in different collectives, and nothing tells which is wrong: "
            f"{'; '.join(places)}."
        )
        return
    if not stall.absent:
        into.fix = _NO_CULPRIT
        into.message = f"Every rank has entered {collective}{place}, and it does not complete."
        return
    rank, *others = stall.absent
    state, into.fix = _state(
        job, rank, collective, seen.stacks.get(rank, Stacks()), errors, silent=rank in stall.silent
    )
    into.message = f"Rank {rank} did not arrive at {collective}{place}: it {state}."
    if others:
        into.message += " " + sentence(f"{name_ranks(others)} did not arrive either")
    into.consequences.extend(f"{agree(r, 'waits', 'wait')} in {name}" for name, r in names.items())


def _state(
    job: Job, rank: int, collective: str, stacks: Stacks, errors: Errors, *, silent: bool = False
) -> tuple[str, str]:
    """Say what a rank is doing in place of going on, and what to do about it."""
    worker = job.workers.get(rank)
    if worker is None or worker.status.switched_off:
        return "never attached" if worker is None else "is no longer debugged", _NEVER_CAME
    if worker.status.done and rank not in errors.ranks and not worker.status.interrupted:
        return f"exited after {worker.status.position.step:,} steps", _LEFT_EARLY
    if collective and ((worker.status.collective.inside and not silent) or rank in errors.ranks):
        other = worker.status.collective.name
        return f"is in {'another ' * (other == collective)}{other} instead", _SAME_COLLECTIVES
    if (loader := stacks.loader).process:
        doing = f" in {loader.calling}" * bool(loader.calling)
        return f"waits for a batch from {loader.process}, which is stuck{doing}", _IN_LOADER
    doing = (
        f" in {stacks.calling}" if stacks.calling else " outside any collective" * bool(collective)
    )
    return f"is stuck{doing}" if stacks.training else "does not answer", _ELSEWHERE.format(
        rank=rank
    )


def _place(seen: StackSamples, rank: int) -> str:
    frames = seen.stacks.get(rank, Stacks()).training
    return f" ({posixpath.basename(frames[0].file)}:{frames[0].line})" if frames else ""
