"""`stepgate check`: run a job with nothing held, end it at a fatal finding, and report."""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from stepgate_client._embedded import embedded_server
from stepgate_client._files import replacing
from stepgate_client._signals import handling
from stepgate_client.launch.process import ENDING, JobProcess, describe_status
from stepgate_client.launch.watch import (
    NO_WORKER,
    POLL_SECONDS,
    Row,
    Watch,
    findings_text,
    remark,
)
from stepgate_client.render.findings_page import findings_page
from stepgate_protos.errors import StepgateError

CLEAN, FOUND, FAILED = 0, 1, 2
REPORT_VERSION = 1
CONSEQUENCE_SECONDS = 10.0
"""How long the other ranks have, after a NaN, to finish its step and say what they saw."""
_MAX_LOST_NAMED = 4


def check_job(command: Sequence[str], report: str | None, *serve_arguments: str) -> int:
    """Returns the status to exit with. The report is written however the job ends."""
    if report is not None:
        _refuse_unwritable(report)
    signals: list[signal.Signals] = []
    with ExitStack() as stack:
        for number in ENDING:
            stack.enter_context(handling([number], partial(signals.append, number)))
        address = stack.enter_context(embedded_server("--unattended", *serve_arguments))
        watch = stack.enter_context(closing(Watch(address)))
        try:
            with closing(JobProcess(command, address, keeps_input=True)) as job:
                by_itself = _follow(job, watch, signals)
                # The findings are final here: what ending the job does to its ranks is our doing.
                if report is not None:
                    write_report(report, watch.findings, watch.warnings, command)
                    report = None
        finally:
            if report is not None:
                write_report(report, watch.findings, watch.warnings, command)
            if listed := watch.findings + watch.warnings:
                print(findings_text(listed, sys.stdout), flush=True)
        if signals:
            remark(f"interrupted, with {_count(watch.findings)} so far. The job was ended.")
            return 128 + signals[0]
        return _verdict(watch, job.status if by_itself else None)


def write_report(
    path: str, findings: list[Row], warnings: list[Row], command: Sequence[str]
) -> None:
    """Writes the report whole, or leaves the file as it was. Its name chooses HTML or JSON."""
    if path.lower().endswith((".html", ".htm")):
        text = findings_page(findings, command, warnings)
    else:
        report = {"version": REPORT_VERSION, "findings": findings, "warnings": warnings}
        text = json.dumps(report, indent=2)
    with replacing(path) as file:
        file.write(f"{text}\n".encode())


def _refuse_unwritable(path: str) -> None:
    """A typing slip should not come to light only after hours of training."""
    file = Path(os.path.realpath(os.path.expanduser(path)))
    place = file if os.path.exists(path) and not os.path.isfile(path) else file.parent
    if os.path.isdir(file) or not (os.path.exists(path) or os.path.isdir(place)):
        raise StepgateError(f"Cannot write the report {path}: name a file in a folder that exists.")
    if os.path.isdir(place) and not os.access(place, os.W_OK):
        raise StepgateError(f"Cannot write the report {path}: choose a folder that is writable.")


def _follow(job: JobProcess, watch: Watch, signals: list[signal.Signals]) -> bool:
    """Returns True when the command has exited, and False when it is to be ended."""
    first_nan: dict[str, float] = {}
    while not job.exited.wait(POLL_SECONDS):
        watch.refresh()
        if signals or any(_is_doomed(watch, name, first_nan) for name in watch.jobs):
            return False
    watch.hear_last_words()
    return True


def _is_doomed(watch: Watch, name: str, first_nan: dict[str, float]) -> bool:
    job = watch.jobs[name]
    steps = [f["step"] or 0 for f in watch.findings_of(name) if f["kind"] == "non_finite"]
    if not steps:
        return job["state"] == "hung" and bool(watch.findings_of(name))
    waited = time.monotonic() - first_nan.setdefault(name, time.monotonic())
    return bool(job["step"] > min(steps) + 1 and not job["saving"]) or waited >= CONSEQUENCE_SECONDS


def _verdict(watch: Watch, status: int | None) -> int:
    outcome = "was ended" if status is None else describe_status(status)
    if watch.findings:
        remark(f"{_count(watch.findings)}. The job {outcome}.")
        return FOUND
    if watch.broken:
        remark(f"the job {outcome}, but it was not examined to its end.")
        return FAILED
    if not watch.jobs:
        remark(NO_WORKER)
    if status:
        lost = [f"rank {w['rank']} on {w['host']}" for w in watch.lost_workers()]
        named = ", ".join(lost[:_MAX_LOST_NAMED]) + ", ..." * (len(lost) > _MAX_LOST_NAMED)
        remark(f"no findings, but the job {outcome}." + f" Lost: {named}." * bool(lost))
        return FAILED
    if watch.jobs:
        steps = sum(job["step"] for job in watch.jobs.values())
        warned = f", and {_count(watch.warnings, 'warning')}" * bool(watch.warnings)
        remark(f"no findings in {steps:,} step{'s' * (steps != 1)}{warned}.")
    return CLEAN


def _count(findings: list[Row], noun: str = "finding") -> str:
    return f"{len(findings) or 'no'} {noun}{'s' * (len(findings) != 1)}"
