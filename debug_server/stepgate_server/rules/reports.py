"""What the rules share: the workers' own reports, and words for sets of ranks."""

from collections.abc import Iterable
from itertools import groupby

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job

MAX_RANGES = 8


def reports(job: Job, kind: str) -> list[Finding]:
    """Return what the workers reported of one kind. The rules change only copies of these."""
    return [
        report
        for worker in job.workers.values()
        for report in worker.reports.values()
        if report.kind == kind
    ]


def copy_of(report: Finding) -> Finding:
    finding = Finding()
    finding.CopyFrom(report)
    return finding


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 3", or "ranks 0-2, 5"."""
    ordered = sorted(set(ranks))
    runs = groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0])
    spans = [[rank for _, rank in run] for _, run in runs]
    words = [f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans]
    if len(words) > MAX_RANGES:
        words[MAX_RANGES:] = [f"... ({len(ordered)} in all)"]
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(words)}"
