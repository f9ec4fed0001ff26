"""A rank that died by a signal, or went away without a word while its peers still needed it.

A process may also leave so when its work is done, or when the whole job is ended from outside.
That harms no peer, and is no finding.
"""

import math

from stepgate_common.wording import agree
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job
from stepgate_server.core.worker import Worker
from stepgate_server.rules.errors import Errors
from stepgate_server.rules.registry import Kind, Severity
from stepgate_server.rules.stalls.tracking import Stall

KIND = Kind(
    "lost_worker",
    Severity.HARMFUL,
    "a rank died by a signal, or went away while its peers needed it",
    blames="that rank; its host is the subject",
    order=30,
    breakdown=True,
)
WAITING_SECONDS = 5.0
"""How long its peers must wait for it. A worker that only lost its link is back before that."""
TOGETHER_SECONDS = 2.0
"""Links that close within this time of each other may do so in any order."""
_NATIVE = (
    "Native code failed at that line. Check the shapes, indices and versions that it is given."
)
_FIXES = {
    "SIGKILL": (
        "The out-of-memory killer is the usual sender: look in the system log of {host}, and at "
        "the job's memory limit. A scheduler sends it too, at the end of a grace period."
    ),
    "SIGBUS": (
        "Mapped memory has gone: /dev/shm or a disk is full on {host}, or a mapped file was cut "
        "short or replaced."
    ),
    "SIGABRT": "A library gave up. Its reason is at the end of that rank's output.",
    **dict.fromkeys(("SIGSEGV", "SIGFPE", "SIGILL", "SIGTRAP", "SIGSYS"), _NATIVE),
}
"""The signals by which a process fails, as against those that ask it to end."""
_CRASHES = _FIXES.keys() - {"SIGKILL", "SIGABRT"}
"""No peer's end brings these on. A launcher may send SIGKILL then, and a library may abort."""
_FIX = (
    "Read the end of that rank's output and the system log of {host}: look for the out-of-memory "
    "killer, a crash in native code, a pre-emption or a network fault."
)


def lost_workers(job: Job) -> list[Worker]:
    """Return the workers that have gone without saying so, the first to go first."""
    gone = [worker for worker in job.workers.values() if worker.lost]
    return [] if job.aborted else sorted(gone, key=lambda worker: worker.left_at)


def find(job: Job, errors: Errors, stall: Stall | None) -> list[Finding]:
    gone = [worker for worker in lost_workers(job) if worker.rank not in errors.ranks]
    if not gone:
        return []
    first = _first_to_fail(gone)
    if errors.of_peers:
        return [_describe(job, first)] * _broke_collectives(job, first, errors, stall)
    if found := _if_harmful(job, first, gone, stall):
        return found
    # An earlier loss that harmed nobody does not explain a crash.
    crashed = (w for w in gone if w.status.death.signal in _FIXES.keys() - {"SIGKILL"})
    return [_describe(job, w) for w in crashed if not _hung_before(w, stall)][:1]


def _first_to_fail(gone: list[Worker]) -> Worker:
    """Among those that went together, how each died says more than whose link closed first."""
    earliest = gone[0]
    together = [w for w in gone if w.left_at - earliest.left_at <= TOGETHER_SECONDS]
    failed = [w for w in together if w.status.death.signal in _FIXES]
    if crashed := [w for w in failed if w.status.death.signal in _CRASHES]:
        return crashed[0]
    # A launcher that kills, kills all that are left.
    if earliest.status.death.signal == "SIGTERM" and len(failed) == 1:
        return earliest if _was_killed_after_a_signal(failed[0]) else failed[0]
    return earliest


def _was_killed_after_a_signal(worker: Worker) -> bool:
    """Whether it handled a request to end, after which a launcher's SIGKILL is no fault."""
    status = worker.status
    return status.death.signal == "SIGKILL" and bool(status.signals or status.interrupted)


def _broke_collectives(job: Job, worker: Worker, errors: Errors, stall: Stall | None) -> bool:
    """A launcher ends the other ranks once one has failed, which is then not their doing."""
    failed = [job.workers[rank] for rank in errors.ranks]
    exited = min((w.heard_at for w in failed if not w.live), default=math.inf)
    if worker.left_at < exited:
        return True
    finished = any(w.status.done and w not in failed for w in job.workers.values())
    if finished or errors.has_timeout or _hung_before(worker, stall):
        return False
    # A connection was closed, so some rank had gone already, though its link outlived the error.
    suspects = [w for w in lost_workers(job) if w.status.death.signal in _FIXES and w not in failed]
    is_alone = suspects == [worker] and not _was_killed_after_a_signal(worker)
    in_time = worker.left_at - exited <= TOGETHER_SECONDS
    return worker.status.death.signal in _CRASHES or (is_alone and in_time)


def _hung_before(worker: Worker, stall: Stall | None) -> bool:
    return stall is not None and stall.declared and worker.left_at > stall.seen_at


def _if_harmful(job: Job, first: Worker, gone: list[Worker], stall: Stall | None) -> list[Finding]:
    later = [worker for worker in gone if worker is not first]
    failed_alone = not _hung_before(first, stall) and _has_failed(first, later)
    if stall is None or first.rank not in stall.absent or first.left_at > stall.seen_at:
        return [_describe(job, first)] * failed_alone
    if not (failed_alone or stall.declared or stall.seconds >= WAITING_SECONDS):
        return []
    finding = _describe(job, first)
    finding.consequences.append(f"{agree(stall.waiting, 'waits', 'wait')} for it")
    return [finding]


def _has_failed(first: Worker, later: list[Worker]) -> bool:
    """Whether it died in a way that shows a fault, whatever its peers made of it."""
    death = first.status.death
    if death.signal in _FIXES:
        return True
    ended_for_it = any(worker.status.death.signal == "SIGTERM" for worker in later)
    return first.status.HasField("death") and death.signal != "SIGTERM" and ended_for_it


def _describe(job: Job, worker: Worker) -> Finding:
    hello, death, step = worker.hello, worker.status.death, worker.status.position.step
    if death.signal:
        how = f"died by {death.signal} in step {step}"
    elif death.HasField("exit_status"):
        how = f"exited with status {death.exit_status} in step {step}, with no error raised"
    elif worker.status.HasField("death"):
        how = f"died in step {step} with no error raised, by a signal such as SIGKILL or by _exit"
    else:
        # Its last news is a moment old. Peers that wait for it know how far it came.
        peers = (w.status for w in job.workers.values() if w is not worker)
        reached = (each.position.step for each in peers if each.collective.count)
        step = max(step, min(reached, default=0))
        how = f"went away in step {step} without raising an error"
    finding = Finding(
        kind="lost_worker",
        rank=worker.rank,
        step=step,
        subject=hello.host,
        message=f"Rank {worker.rank} on {hello.host} (pid {hello.pid}) {how}.",
        evidence="observed",
        fix=_FIXES.get(death.signal, _FIX).format(host=hello.host),
    )
    if death.stack.frames:
        finding.location.CopyFrom(death.stack.frames[0])
        finding.stacks.append(death.stack)
        finding.stacks[0].ranks[:] = [worker.rank]
    elif _FIXES.get(death.signal) == _NATIVE:
        finding.fix = "Native code failed. The end of that rank's output may have its stack."
    return finding
