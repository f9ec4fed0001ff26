"""What the rules share: the workers' own reports, and words for sets of ranks."""

from collections.abc import Collection, Iterable
from itertools import groupby

from stepgate_common.transport.messages import copy_of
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


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 3", or "ranks 0-2, 5"."""
    ordered = sorted(set(ranks))
    runs = groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0])
    spans = [[rank for _, rank in run] for _, run in runs]
    words = [f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans]
    if len(words) > MAX_RANGES:
        words[MAX_RANGES:] = [f"... ({len(ordered)} in all)"]
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(words)}"


def merged(job: Job, kind: str) -> list[Finding]:
    """Make one finding of what several ranks said alike. A rank is blamed only if it is alone."""
    alike: dict[str, list[Finding]] = {}
    for report in sorted(reports(job, kind), key=lambda report: (report.step, report.rank)):
        if not report.handled:
            alike.setdefault(report.subject, []).append(report)
    findings = []
    for group in alike.values():
        finding, ranks = copy_of(group[0]), {report.rank for report in group}
        if len(ranks) > 1:
            finding.ClearField("rank")
            finding.message += f" This is so on {name_ranks(ranks)}."
        findings.append(finding)
    return findings


def agree(ranks: Collection[int], one: str, several: str) -> str:
    """Return ranks with their verb: "rank 3 waits", or "ranks 0-2 wait"."""
    return f"{name_ranks(ranks)} {one if len(ranks) == 1 else several}"


def sentence(words: str) -> str:
    return f"{words[:1].upper()}{words[1:]}."
