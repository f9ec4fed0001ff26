"""Trainable weights that never change. Each worker sees it for itself, and reports it."""

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job
from stepgate_server.rules.reports import merged


def find(job: Job) -> list[Finding]:
    return merged(job, "not_updated")
