"""Stops and findings as the blocks that consoles get. These keys are public."""

import posixpath
from collections.abc import Sequence

from stepgate_common.frame import Location
from stepgate_common.inspection.display import finding_row
from stepgate_common.wording import agree, name_ranks
from stepgate_protos.v1 import console_pb2, finding_pb2
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.jobs_pb2 import JobState
from stepgate_server.commands.blocks import Block, Row, block, plural, text
from stepgate_server.core.holds import Mode
from stepgate_server.core.job import Job
from stepgate_server.core.overview import state_of
from stepgate_server.core.recorded import RecordedJob
from stepgate_server.core.worker import State, Worker
from stepgate_server.rules.errors import is_of_peer
from stepgate_server.rules.registry import kind_of


def short_place(file: str, line: int) -> str:
    name = posixpath.basename(file.replace("\\", "/"))
    return f"{name}:{line}"


def made_where(stack: Sequence[Location]) -> str | None:
    return short_place(stack[0].file, stack[0].line) if stack else None


def frame_rows(frames: Sequence[finding_pb2.Location]) -> list[Row]:
    """Return a stack's frames as the leaves of a tree."""
    return [
        {
            "depth": 1,
            "name": f"{number}  {short_place(at.file, at.line)}",
            "detail": f"in {at.function}  {at.text}",
            "bad": False,
            "file": at.file,
            "line": at.line,
            "function": at.function,
        }
        for number, at in enumerate(frames)
    ]


def findings_block(findings: Sequence[Finding], title: str = "", key: str = "findings") -> Block:
    rows = [finding_row(finding) for finding in findings]
    return block(console_pb2.BLOCK_KIND_FINDINGS, key, rows, title)


def saved_note(job: Job) -> list[Block]:
    """Say where the evidence went that no console saw."""
    words = f"Its evidence is saved. On the server's machine: stepgate open {job.saved_in}"
    return [text(words, "evidence")] * bool(job.saved_in)


def fault_of(job: Job, worker: Worker) -> Finding | None:
    """Return the finding behind a worker's stop: the job's root cause, where that covers it."""
    stop = worker.own_stop if worker.state is State.HELD else None
    if stop is None or (report := worker.reports.get(stop.finding)) is None:
        hang = (f for f in job.findings if f.kind == "hang" and f.attempt == job.attempt)
        return next(hang, None) if job.hung else None
    if report.kind == "exception" and is_of_peer(job, report):  # Its cause may be yet to come.
        causes = (f for f in job.findings if kind_of(f).breakdown and f.attempt == job.attempt)
        return next(causes, None)
    if report.warning:  # Only a recording stops at one.
        return report
    earlier = (f for f in reversed(job.findings) if f.kind == report.kind and f.step <= report.step)
    return next(earlier, report)


def job_state(job: Job) -> str:
    return JobState.Name(state_of(job)).removeprefix("JOB_STATE_").lower()


def where(worker: Worker) -> str:
    """Return a position such as `rank 1 · epoch 2 · step 37 · run 41 (training) · train.py:28`."""
    at, stop = worker.status.position, worker.status.stop
    parts = [f"rank {worker.rank}", f"epoch {at.epoch if at.HasField('epoch') else '?'}"]
    parts.append(f"step {at.step}")
    if _at_start(worker) or (stop.place == pb.PLACE_LINE and not at.run):
        parts.append("before run 1")
    else:
        after = "after " * (stop.place in (pb.PLACE_GATE, pb.PLACE_RUN))
        parts.append(f"{after}run {at.run} ({'training' if at.training else 'trains nothing'})")
    if stop.op:
        parts.append(f"op {stop.op}")
    if stop.location.file:
        parts.append(short_place(stop.location.file, stop.location.line))
    return " · ".join(parts)


def status_line(job: Job, worker: Worker) -> str:
    return f"{job.name} · {job_state(job)} · {where(worker)}"


def stop_block(job: Job, worker: Worker) -> Block:
    """Say where a job is and why, as seen from one rank."""
    at, stop = worker.status.position, worker.status.stop
    reason, detail = _reason(job, worker)
    data = {
        "job": job.name,
        "state": job_state(job),
        "rank": worker.rank,
        "epoch": at.epoch if at.HasField("epoch") else None,
        "step": at.step,
        "run": at.run,
        "training": at.training,
        "op": stop.op or None,
        "file": stop.location.file or None,
        "line": stop.location.line or None,
        "source": stop.location.text or None,
        "reason": reason,
        "detail": detail,
        "where": where(worker),
        "workers": job.states(),
        "changes": job.changes,
    }
    return block(console_pb2.BLOCK_KIND_STOP, "stop", data)


def _at_start(worker: Worker) -> bool:
    return worker.status.stop.place == pb.PLACE_GATE and not worker.steps_done


def _reason(job: Job, worker: Worker) -> tuple[str | None, str]:
    if job.ended:
        return _ending(job)
    if isinstance(job, RecordedJob) and worker.state is State.HELD:
        return "recorded", f"stop {job.stop_number} of the recording; `stops` lists them all"
    if job.joining:
        return "joining", f"{len(job.workers)} of {job.world_size} ranks have joined"
    if not job.stopped:
        return None, {Mode.DETACHED: "detached", Mode.SUSPENDED: job.note}.get(job.mode, "")
    if worker.state is not State.HELD:
        if job.hung:
            return "hang", "the job hangs"
        return worker.state.value, f"rank {worker.rank} {why_silent(job, worker)}"
    if stop := worker.own_stop:
        if stop.reason == pb.REASON_BREAKPOINT:
            which = (
                f"breakpoint {stop.breakpoint}" if stop.breakpoint else "the script's breakpoint"
            )
            return "breakpoint", f"{which}: {stop.detail}".removesuffix(": ")
        if stop.reason != pb.REASON_FAULT:
            return "move", stop.detail
        if stop.place == pb.PLACE_ERROR:
            report = worker.reports.get(stop.finding, Finding())
            what = "an error from a missing peer" if is_of_peer(job, report) else "an error"
            return "error", f"{what}; the script sees it when the job goes on"
        in_time = stop.place == pb.PLACE_UPDATE and not stop.updating
        intact = ", before the update: the weights are intact" * in_time
        fault = worker.reports.get(stop.finding, Finding())
        return "non_finite", "a NaN or an Inf" + intact * (fault.phase != "update")
    if _at_start(worker):
        return "start", "before its first run"
    step, due = worker.status.position.step, job.step_breakpoint
    if due and due.step <= step:
        return "breakpoint", f"breakpoint {due.id}: " + _asked(due.step, step)
    if job.target:
        return "move", job.note or _asked(job.target, step) * (job.target != step)
    if worker.rank != job.focus and job.workers[job.focus].own_stop:
        return "peer", f"held for rank {job.focus}"
    return "pause", job.note


def _asked(wanted: int, step: int) -> str:
    return f"step {step}" if wanted == step else f"asked for step {wanted}, stopped at {step}"


def _ending(job: Job) -> tuple[str, str]:
    if job.aborted:
        return "aborted", "the job was aborted"
    if lost := [worker.rank for worker in job.workers.values() if worker.state is State.LOST]:
        kinds = {finding.kind for finding in job.findings if finding.attempt == job.attempt}
        if "hang" in kinds and "lost_worker" not in kinds:
            return "lost", f"the job hung, and {agree(lost, 'was', 'were')} then ended"
        if all(job.workers[rank].status.death.signal for rank in lost):
            return "lost", f"{name_ranks(lost)} died by a signal"
        if isinstance(job, RecordedJob) and all(f.kind != "lost_worker" for f in job.findings):
            return "lost", f"{name_ranks(lost)} outlived the server, or went away without a word"
        return "lost", f"{name_ranks(lost)} went away without a word"
    if any(f.kind == "exception" and f.attempt == job.attempt for f in job.findings):
        return "failed", "the job ended with an error"
    found = f", with {plural(len(job.findings), 'finding')}" * bool(job.findings)
    return "finished", f"{plural(len(job.workers), 'worker')} finished{found}"


def why_silent(job: Job, worker: Worker) -> str:
    """Say why a worker that is not held cannot answer, as in "waits in all_reduce for rank 1"."""
    if isinstance(job, RecordedJob):
        return "was not recorded at this stop"
    if worker.state is not State.BLOCKED:
        return f"is {worker.state.value}"
    collective = worker.status.collective
    inside = f" in {collective.name}" if collective.inside else ""
    held = [other.rank for other in job.live() if other.state is State.HELD]
    return f"waits{inside} for {name_ranks(held)}" if held else f"is stuck{inside}"
