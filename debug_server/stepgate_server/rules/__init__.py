"""The rules: one file for each diagnosis. Each reads a job and returns its findings."""

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job
from stepgate_server.rules import exception, non_finite, workers_alike

HANG_SECONDS = 60.0
RULES = (non_finite.find, exception.find, workers_alike.find)


def diagnose(job: Job, hang_seconds: float = HANG_SECONDS) -> list[Finding]:
    """Return a job's findings, root cause first."""
    return sorted((finding for rule in RULES for finding in rule(job)), key=lambda f: f.step)
