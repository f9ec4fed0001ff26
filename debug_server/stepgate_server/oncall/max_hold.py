"""`--max-hold`: let a job go on when it has been held too long with no console attached."""

import asyncio
import logging
import time

from stepgate_server.core.hub import Hub
from stepgate_server.core.job import Job
from stepgate_server.core.worker import State

TICK_SECONDS = 0.25
SAVING_SECONDS = 30.0
"""How much longer a job may be held while its evidence is being saved."""
_log = logging.getLogger("stepgate.server")


async def limit_holds(hub: Hub, seconds: float) -> None:
    """Run until cancelled. The job is detached, or a breakpoint would only hold it again."""
    since: dict[Job, float] = {}
    while True:
        await asyncio.sleep(TICK_SECONDS)
        now = time.monotonic()
        held = (job for job in hub.jobs.values() if any(w.state is State.HELD for w in job.live()))
        since = {} if hub.consoles else {job: since.get(job, now) for job in held}
        for job, began in since.items():
            waited = now - max(began, hub.attended_at)
            if waited >= seconds + (SAVING_SECONDS if job.saving else 0) and not job.changing:
                _log.warning(
                    "job %r was held for %g s with no console, and goes on", job.name, seconds
                )
                job.detach()
                hub.update(job)
