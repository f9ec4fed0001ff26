"""The server's clock: it renews leases, notices silent workers, and has the rules run."""

import asyncio
import time

from stepgate_server.core.hub import Hub
from stepgate_server.core.job import Job
from stepgate_server.core.membership import LOST_SECONDS
from stepgate_server.core.worker import Worker

TICK_SECONDS = 0.5
_WORKERS_PER_BEAT_SECOND = 200


async def keep_time(hub: Hub, lost_seconds: float = LOST_SECONDS) -> None:
    """Run until cancelled."""
    beat_at = ticked_at = time.monotonic()
    while True:
        await asyncio.sleep(TICK_SECONDS)
        now = time.monotonic()
        # Time for which this server was itself frozen is not held against a worker.
        frozen, ticked_at = max(0.0, now - ticked_at - 2 * TICK_SECONDS), now
        jobs = [job for job in hub.jobs.values() if not job.ended]
        workers = [(job, worker) for job in jobs for worker in job.live()]
        beat = now - beat_at >= min(5.0, len(workers) / _WORKERS_PER_BEAT_SECOND)
        beat_at = now if beat else beat_at
        for job, worker in workers:
            worker.heard_at += frozen
            _check_on(hub, job, worker, lost_seconds, beat=beat)
        for job in jobs:
            hub.touch(job)


def _check_on(hub: Hub, job: Job, worker: Worker, lost_seconds: float, *, beat: bool) -> None:
    if (port := worker.port) is None:
        return
    try:
        # A call that keeps Python's lock silences a worker, while gRPC still answers pings.
        if not worker.hello.monitored and time.monotonic() - worker.heard_at > lost_seconds:
            port.close()
            hub.leave(job, worker, port)
        elif beat:
            port.beat(hub.consoles > 0)
    except Exception:  # Every other worker's lease depends on the clock.
        hub.log_failure(job, "a heartbeat")
