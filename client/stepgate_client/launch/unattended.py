"""`stepgate check`: run a job with nobody watching, end it at a fatal finding, and report."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Hashable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from stepgate_client.api.embedded import embedded_server
from stepgate_client.api.errors import CommandError
from stepgate_client.api.report import Examined, Report
from stepgate_client.launch.ignoring import ignore_flags
from stepgate_client.launch.messages import print_findings, remark
from stepgate_client.launch.monitor import POLL_SECONDS, JobMonitor
from stepgate_client.launch.process import JobProcess, describe_status, job_environment
from stepgate_client.launch.redaction import Secrets
from stepgate_client.launch.report_file import (
    NOT_STARTED,
    can_be_rewritten,
    write_failure,
    write_report,
)
from stepgate_client.signals import ENDING, PASSED_ON, handling_each
from stepgate_common.errors import StepgateError
from stepgate_common.findings import identity
from stepgate_common.language.ignores import Ignore
from stepgate_protos.v1.jobs_pb2 import JOB_STATE_HELD, JOB_STATE_HUNG

CLEAN, FOUND, FAILED = 0, 1, 2
CONSEQUENCE_SECONDS = 10.0
"""How long the other ranks have, after a NaN, to reach their hold and say what they saw."""
_MAX_LOST_NAMED = 4


@dataclass(frozen=True)
class CheckSettings:
    report: str | None
    ignores: Sequence[Ignore]
    strict: bool
    allow_unwatched: bool
    hang_seconds: float | None


def check_job(command: Sequence[str], settings: CheckSettings, *serve_arguments: str) -> int:
    """Returns the status to exit with. The report is written however the job ends."""
    check = _CheckRun(settings, Secrets(command, os.environ))
    flags = *serve_arguments, *ignore_flags(settings.ignores)
    with handling_each(PASSED_ON, check.hear):
        try:
            with (
                embedded_server("--unattended", *flags) as address,
                closing(JobMonitor(address, settings.ignores, settings.hang_seconds)) as monitor,
            ):
                return check.run(command, address, monitor)
        except StepgateError:
            if not check.started:
                write_failure(settings.report, NOT_STARTED)
            raise


class _CheckRun:
    def __init__(self, settings: CheckSettings, secrets: Secrets) -> None:
        self._settings, self._secrets = settings, secrets
        self._running: tuple[JobProcess, JobMonitor] | None = None
        self._interruption: signal.Signals | None = None
        self._ruined_at: dict[str, float] = {}
        """When each job that a NaN is about to ruin was first seen to have it."""
        self._held_at: dict[str, float] = {}
        self._partial = False
        """Whether some rank, or the end of some job, was not seen."""
        self._stalls_told: set[Hashable] = set()
        self._withheld: list[signal.Signals] = []
        """Signals for which there is no job yet, or whose handler would end a hold at a NaN."""

    @property
    def started(self) -> bool:
        return self._running is not None

    def hear(self, number: signal.Signals) -> None:
        if number in ENDING:
            self._interruption = self._interruption or number
        if self._running and not self._ruined_at:
            job, monitor = self._running
            monitor.excuse(number)
            job.pass_on(number)
        else:
            self._withheld.append(number)

    def run(self, command: Sequence[str], address: str, monitor: JobMonitor) -> int:
        if self._interruption:
            return self._finish(Report("was not started", Examined()), FAILED)
        job = JobProcess(command, job_environment(address), monitor.local_workers, keeps_input=True)
        self._running = job, monitor
        reason = self._follow(job, monitor)
        self._partial = bool(monitor.unfinished()) or any(j.unseen for j in monitor.jobs.values())
        # The findings are final here: what ending the job does to its ranks is our doing.
        if reason:
            report = _report(monitor, f"was ended {reason}")
        else:
            report = _report(monitor, _outcome(job.status, monitor), left=monitor.unfinished())
        self._write_early(report)
        if self._ruined_at:
            names = list(self._ruined_at)
            job.end_after(lambda: list(map(monitor.abort, names)), monitor.local_workers(names))
        elif reason or any(_hangs(monitor, name) for name in monitor.unfinished()):
            job.end()
        if not reason:
            monitor.release()
            job.end_orphans()
        failed = bool(reason or job.status or monitor.broken)
        return self._finish(report, self._verdict(report, failed))

    def _write(self, report: Report) -> None:
        if self._settings.report is not None:
            write_report(self._settings.report, self._secrets.removed_from(report))

    def _write_early(self, report: Report) -> None:
        """A scheduler may kill us before the job has ended. A failure is told at the last write."""
        if self._settings.report is not None and can_be_rewritten(self._settings.report):
            with suppress(CommandError):
                self._write(report)

    def _follow(self, job: JobProcess, monitor: JobMonitor) -> str | None:
        """Returns None when the command has exited, or else why it is to be ended."""
        told = False
        while not job.exited.wait(POLL_SECONDS):
            monitor.refresh()
            self._tell_of_stalls(monitor)
            for name in monitor.unfinished():
                if reason := self._judge(monitor, name):
                    return reason
            if job.insisted:
                return "at a second interrupt"
            self._ruined_at = {
                n: t for n, t in self._ruined_at.items() if n in monitor.unfinished()
            }
            while self._withheld and not self._ruined_at:
                self.hear(self._withheld.pop(0))
            if self._interruption and not told and not self._ruined_at:
                told, signal_name = True, self._interruption.name
                remark(f"passed {signal_name} on, and waiting for the job. Ctrl-C now kills it.")
                self._write_early(_report(monitor, f"was still running after {signal_name}"))
        monitor.wait_for_endings()
        self._ruined_at = {}
        for name in monitor.unfinished():  # A rank that has lost its launcher may be held at a NaN.
            self._judge(monitor, name)
        return None

    def _tell_of_stalls(self, monitor: JobMonitor) -> None:
        """Slow work may be waited for a long time, and its warning goes when it ends."""
        stalls = {identity(each): each for each in monitor.warnings if each["kind"] == "hang"}
        print_findings([stalls[key] for key in stalls.keys() - self._stalls_told], sys.stderr)
        self._stalls_told = set(stalls)

    def _judge(self, monitor: JobMonitor, name: str) -> str | None:
        """Says why a job must be ended now, if it must. One that is held for nothing goes on."""
        job, now = monitor.jobs[name], time.monotonic()
        kinds = {finding["kind"] for finding in monitor.findings_of(name)}
        ignored = {finding["kind"] for finding in monitor.findings_of(name, ignored=True)}
        if "non_finite" in kinds:
            waited = now - self._ruined_at.setdefault(name, now)
            ready = job.state == JOB_STATE_HELD and not job.saving
            if ready or self._interruption or waited >= CONSEQUENCE_SECONDS:
                return "for a NaN or an Inf"
            return None
        self._ruined_at.pop(name, None)
        if job.state != JOB_STATE_HELD:
            self._held_at.pop(name, None)
        elif now - self._held_at.setdefault(name, now) >= CONSEQUENCE_SECONDS or (
            "non_finite" in ignored and not job.saving
        ):
            monitor.detach(name)
        return "for a hang" if _hangs(monitor, name) else None

    def _verdict(self, report: Report, failed: bool) -> int:
        if report.findings or (report.warnings and self._settings.strict):
            return FOUND
        unwatched = self._partial or not report.examined.steps
        return FAILED if failed or (unwatched and not self._settings.allow_unwatched) else CLEAN

    def _finish(self, report: Report, status: int) -> int:
        print_findings(report.findings + report.warnings, sys.stdout)
        examined = report.examined
        scope = f" in {examined}" * bool(examined.steps)
        remark(f"{report.headline}{scope}. The command {report.outcome}.")
        for sentence in examined.unseen:
            remark(sentence)
        if self._interruption:
            remark(f"interrupted by {self._interruption.name}.")
        elif status == FAILED and not examined.steps and not self._settings.allow_unwatched:
            remark("if this command is not meant to train, give --allow-unwatched.")
        elif status == FAILED and self._partial and not self._settings.allow_unwatched:
            remark("to pass a job that was seen only in part, give --allow-unwatched.")
        elif status == FOUND and not report.findings:
            remark("with --strict, a warning fails the check.")
        self._write(report)
        return 128 + self._interruption if self._interruption else status


def _hangs(monitor: JobMonitor, name: str) -> bool:
    """Whether a job hangs, and neither `--ignore` nor a signal excuses that."""
    ignored = {finding["kind"] for finding in monitor.findings_of(name, ignored=True)}
    is_diagnosed = bool(monitor.findings_of(name) or ignored)
    is_excused = "hang" in ignored or monitor.is_excusing
    return monitor.jobs[name].state == JOB_STATE_HUNG and is_diagnosed and not is_excused


def _report(monitor: JobMonitor, outcome: str, left: Sequence[str] = ()) -> Report:
    jobs = monitor.jobs.values()
    examined = Examined(
        jobs=len(jobs),
        ranks=sum(job.workers for job in jobs),
        steps=sum(job.steps for job in jobs),
        restarts=sum(job.attempts - 1 for job in jobs),
        unseen=monitor.unseen,
    )
    if left and not monitor.broken:
        late = [f"{name} outlived the command, and was not examined to its end." for name in left]
        examined = replace(examined, unseen=examined.unseen + late)
    programs = list(dict.fromkeys(job.program for job in jobs))
    return Report(
        outcome, examined, monitor.findings, monitor.warnings, len(monitor.ignored), programs
    )


def _outcome(status: int, monitor: JobMonitor) -> str:
    """How the command ended, with the ranks that it lost if nothing else explains a failure."""
    if not status or monitor.findings or monitor.is_excusing:
        return describe_status(status)
    lost = [f"rank {worker.rank} on {worker.host}" for worker in monitor.lost_workers()]
    named = ", ".join(lost[:_MAX_LOST_NAMED]) + ", ..." * (len(lost) > _MAX_LOST_NAMED)
    return describe_status(status) + f", and lost {named}" * bool(lost)
