"""End a hold that the job cannot afford: at a signal, a crash, or a timeout that is running."""

import logging
import math
import time

from stepgate_common.control.gate import CUT_OFF_SECONDS, USABLE_SHARE
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_server.core.holds import Mode
from stepgate_server.core.job import Job
from stepgate_server.core.worker import Worker

ENDING_SECONDS = 600.0
"""For how long after a signal nothing stops a job. One that lives longer was not ending."""
CONSOLE_SECONDS = 2.0
"""How long an error holds a job for a console that may be between two commands."""
_SETTLE_SECONDS = 0.2
_log = logging.getLogger("stepgate.server")


def release_if_due(job: Job, unattended_since: float | None) -> None:
    """`unattended_since` is when the last console left; None while one is attached."""
    if job.aborted:
        return
    now, live = time.monotonic(), job.live()
    if signalled := [worker for worker in live if worker.status.signals > worker.signals_seen]:
        for worker in signalled:
            worker.signals_seen = worker.status.signals
        job.suspend(_said(job, f"rank {signalled[0].rank} got a signal, so nothing holds the job"))
    elif job.mode is Mode.SUSPENDED and now - job.signalled_at > ENDING_SECONDS:
        job.end_suspension()
    held = [worker for worker in live if worker.stop and job.is_current(worker)]
    if not held or job.changing:
        return
    shown = job.stopped and job.shown_stop == job.stop_number
    alone = unattended_since is not None and now - unattended_since >= CONSOLE_SECONDS
    if alone and not shown and any(_crashed(worker, now) for worker in held):
        _said(job, "an error came with no console attached, so it is not held")
        job.release_error()
    elif late := next((worker for worker in live if _times_out(job, worker, held)), None):
        waited = late.status.collective.name.removeprefix("a ") or "collective"
        note = _said(job, f"moved on, as rank {late.rank}'s {waited} was about to time out")
        job.move_on(max(worker.status.position.step for worker in held) + 1 - job.step, note)
    elif job.risks_timeout and _undebugged_rank_waits(job, held, now):
        _said(job, "a rank that is not debugged would time out waiting, so the hold ends")
        job.resume()
    elif cut := next((w for w in job.workers.values() if _is_cut_off(w, now)), None):
        cut.status.ClearField("stop")
        _said(job, f"rank {cut.rank} is cut off and can wait no longer, so the hold ends")
        job.resume()


def _crashed(worker: Worker, now: float) -> bool:
    at_error = worker.own_stop is not None and worker.status.stop.place == pb.PLACE_ERROR
    return at_error and now - worker.stopped_at >= CONSOLE_SECONDS


def _times_out(job: Job, worker: Worker, held: list[Worker]) -> bool:
    status = worker.status
    if not (status.HasField("hold_seconds_left") and job.is_current(worker)):
        return False
    # A rank that has just come to a gate may have let this one out of its wait.
    at_gates = [each.stopped_at for each in held if each.status.stop.place == pb.PLACE_GATE]
    fresh = len(at_gates) < len(held) or worker.heard_at > max(at_gates) + _SETTLE_SECONDS
    return fresh and status.hold_seconds_left <= time.monotonic() - worker.heard_at


def _undebugged_rank_waits(job: Job, held: list[Worker], now: float) -> bool:
    """Nothing can extend such a rank's timeouts."""
    if job.complete and not any(worker.status.switched_off for worker in job.workers.values()):
        return False
    timeouts = filter(None, (worker.status.timeout_seconds for worker in job.live()))
    usable = USABLE_SHARE * min(timeouts, default=math.inf)
    return now - min(worker.stopped_at for worker in held) > usable


def _is_cut_off(worker: Worker, now: float) -> bool:
    status = worker.status
    waits = worker.lost and worker.stop and status.timeout_seconds and not status.HasField("death")
    return bool(waits) and now - worker.heard_at > CUT_OFF_SECONDS


def _said(job: Job, why: str) -> str:
    _log.warning("job %r: %s", job.name, "".join(filter(str.isprintable, why)))
    return why
