"""A rank that went away without a word, while its peers still needed it.

A process may also leave so when its work is done, or when the whole job is ended from outside.
That harms no peer, and is no finding.
"""

import math

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job
from stepgate_server.core.worker import Worker
from stepgate_server.rules.exception import Errors
from stepgate_server.rules.reports import agree
from stepgate_server.rules.stalls import Stall

WAITING_SECONDS = 5.0
"""How long its peers must wait for it. A worker that only lost its link is back before that."""
_FIX = (
    "Read the end of that rank's output and the system log of {host}: look for the out-of-memory "
    "killer, a crash in native code, a pre-emption or a network fault."
)


def lost_workers(job: Job) -> list[Worker]:
    """Return the workers that have gone without saying so, the first to go first."""
    gone = [w for w in job.workers.values() if w.port is None and not w.status.done]
    return [] if job.plan.aborted else sorted(gone, key=lambda worker: worker.left_at)


def find(job: Job, errors: Errors, stall: Stall | None) -> list[Finding]:
    first = next((w for w in lost_workers(job) if w.rank not in errors.ranks), None)
    if first is None:
        return []
    if errors.of_peers:
        # A launcher ends the other ranks once one has failed, which is then not their doing.
        failed = [job.workers[rank] for rank in errors.ranks]
        exited = min((w.heard_at for w in failed if not w.live), default=math.inf)
        return [_describe(first)] if first.left_at < exited else []
    if stall is None or first.rank not in stall.absent or first.left_at > stall.seen_at:
        return []
    if stall.seconds < WAITING_SECONDS and not stall.declared:
        return []
    finding = _describe(first)
    finding.consequences.append(f"{agree(stall.waiting, 'waits', 'wait')} for it")
    return [finding]


def _describe(worker: Worker) -> Finding:
    hello = worker.hello
    return Finding(
        kind="lost_worker",
        rank=worker.rank,
        step=worker.status.position.step,
        subject=hello.host,
        message=(
            f"Rank {worker.rank} on {hello.host} (pid {hello.pid}) went away without raising an "
            f"error. It was last heard from at step {worker.status.position.step}."
        ),
        evidence="observed",
        fix=_FIX.format(host=hello.host),
    )
