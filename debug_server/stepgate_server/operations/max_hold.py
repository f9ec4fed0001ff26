"""`--max-hold`: let a job go on when it has been held too long with no console attached."""

import asyncio
import time

from stepgate_server.core.hub import Hub
from stepgate_server.core.job import Job
from stepgate_server.core.worker import State
from stepgate_server.logs import log_warning
from stepgate_server.store.recorder import Recorder

MAX_HOLD_SECONDS = 1800.0
TICK_SECONDS = 0.25
SAVING_SECONDS = 30.0
"""How much longer a job may be held while its evidence is being saved."""


async def limit_holds(hub: Hub, seconds: float, recorder: Recorder | None) -> None:
    """Run until cancelled. The job is detached, or a breakpoint would only hold it again."""
    since: dict[Job, float] = {}
    while True:
        await asyncio.sleep(TICK_SECONDS)
        now = time.monotonic()
        held = (job for job in hub.jobs.values() if any(w.state is State.HELD for w in job.live()))
        since = {} if hub.consoles else {job: since.get(job, now) for job in held}
        for job, began in since.items():
            overdue = now - max(began, hub.attended_at) - seconds
            if overdue < 0 or job.changing:
                continue
            if recorder:
                recorder.save_stop(job)
            if not job.saving or overdue >= SAVING_SECONDS:
                words = f"Job {job.name!r} was held for {seconds:g} s with no console, and goes on."
                log_warning("released", words, job=job.name, step=job.step)
                if recorder:
                    recorder.tell_of_evidence(job)
                job.detach()
                hub.update(job)
