"""Summaries, findings and stops as the data that consoles get. These keys are public."""

import posixpath
from collections.abc import Sequence

from stepgate_common.frame import Location
from stepgate_common.inspection.explain import count_bad
from stepgate_common.inspection.trace import is_bad
from stepgate_common.tensors.stats import COUNTS
from stepgate_protos.v1 import console_pb2, finding_pb2
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Finding, RankStack
from stepgate_protos.v1.tensor_pb2 import TensorStats
from stepgate_server.commands.blocks import Block, Row, block, plural, text
from stepgate_server.core.job import Job
from stepgate_server.core.recorded import RecordedJob
from stepgate_server.core.worker import State, Worker
from stepgate_server.rules.exception import is_of_peer
from stepgate_server.rules.reports import name_ranks

MOMENTS = ("min", "max", "mean", "std", "norm")
_BREAKDOWNS = ("exception", "hang", "lost_worker")


def short_place(file: str, line: int) -> str:
    name = posixpath.basename(file.replace("\\", "/"))
    return f"{name}:{line}"


def made_where(stack: Sequence[Location]) -> str | None:
    return short_place(stack[0].file, stack[0].line) if stack else None


def value_words(stats: TensorStats) -> str:
    """Say in a few words what a tensor holds."""
    if stats.unavailable:
        return stats.unavailable
    if not stats.count:
        return "empty"
    if stats.count == 1 and is_bad(stats):
        return count_bad(stats).removeprefix("1 ")
    words = [count_bad(stats)] if is_bad(stats) else []
    if stats.HasField("min") and stats.min == stats.max:
        lead = "the rest " if words else "all " * (stats.count > 1)
        words.append(f"{lead}{stats.min + 0:.6g}")  # Adding 0 turns -0 into 0.
    elif stats.HasField("min"):
        words.append(f"{stats.min + 0:.4g} to {stats.max + 0:.4g}, mean {stats.mean:.4g}")
    return ", ".join(words)


def value_and_place(stats: TensorStats) -> str:
    """The same, and how it is spread over ranks if it is."""
    shard = stats.shard
    if not stats.HasField("shard"):
        return value_words(stats)
    if not shard.joined:
        place = f"this rank's {'term' if shard.terms else 'shard'} of {list(shard.shape)}"
        return f"{value_words(stats)} · {place}, {shard.placement}"
    lacking = f", leaving out {shard.unseen:,} on ranks that are not held" * bool(shard.unseen)
    return f"{value_words(stats)} · {shard.placement} on {name_ranks(shard.ranks)}{lacking}"


def summary_line(stats: TensorStats) -> str:
    if stats.unavailable:
        return stats.unavailable
    return f"{stats.dtype}{list(stats.shape)} {value_and_place(stats)}".strip()


def stats_row(stats: TensorStats) -> Row:
    return {
        "name": stats.name,
        "dtype": stats.dtype or None,
        "shape": None if stats.unavailable else list(stats.shape),
        **{name: getattr(stats, name) for name in COUNTS},
        **{name: getattr(stats, name) if stats.HasField("min") else None for name in MOMENTS},
        "unavailable": stats.unavailable or None,
        "placement": stats.shard.placement or None,
        "summary": summary_line(stats),
    }


def finding_row(finding: Finding) -> Row:
    return {
        "kind": finding.kind,
        "rank": finding.rank if finding.HasField("rank") else None,
        "step": finding.step if finding.HasField("step") else None,
        "micro_batch": finding.micro_batch if finding.HasField("micro_batch") else None,
        "micro_batches": finding.micro_batches or None,
        "phase": finding.phase or None,
        "subject": finding.subject or None,
        "op": finding.op or None,
        "file": finding.location.file or None,
        "line": finding.location.line or None,
        "source": finding.location.text or None,
        "message": finding.message,
        "evidence": finding.evidence,
        "fix": finding.fix or None,
        "inputs": [stats_row(stats) for stats in finding.inputs],
        "path": list(finding.path),
        "consequences": list(finding.consequences),
        "warning": finding.warning,
        "attempt": finding.attempt,
        "stacks": [_stack_row(stack) for stack in finding.stacks],
    }


def _stack_row(stack: RankStack) -> Row:
    frames = [
        {"file": at.file, "line": at.line, "function": at.function, "text": at.text}
        for at in stack.frames
    ]
    ranks = list(stack.ranks)
    return {"ranks": ranks, "process": stack.process, "calling": stack.calling, "frames": frames}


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
        causes = (f for f in job.findings if f.kind in _BREAKDOWNS and f.attempt == job.attempt)
        return next(causes, None)
    earlier = (f for f in reversed(job.findings) if f.kind == report.kind and f.step <= report.step)
    return next(earlier, report)


def job_state(job: Job) -> str:
    if job.ended:
        return "ended"
    if isinstance(job, RecordedJob):
        return "recorded"
    return ("hung" if job.hung else "held") if job.stopped else "running"


def where(worker: Worker) -> str:
    """Return a position such as `rank 1 · epoch 2 · step 37 · run 41 (training) · train.py:28`."""
    at, stop = worker.status.position, worker.status.stop
    parts = [f"rank {worker.rank}", f"epoch {at.epoch if at.HasField('epoch') else '?'}"]
    parts.append(f"step {at.step}")
    if _at_start(worker):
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
    }
    return block(console_pb2.BLOCK_KIND_STOP, "stop", data)


def _at_start(worker: Worker) -> bool:
    return worker.status.stop.place == pb.PLACE_GATE and not worker.steps_done


def _reason(job: Job, worker: Worker) -> tuple[str | None, str]:
    if job.ended:
        return _ending(job)
    if isinstance(job, RecordedJob) and worker.state is State.HELD:
        return "recorded", f"stop {job.stop_number} of the recording; `stops` lists them all"
    if not job.complete and not job.commanded:
        return "joining", f"{len(job.workers)} of {job.world_size} ranks have joined"
    if not job.stopped:
        return None, "detached" if job.plan.detached else job.note * job.plan.suspended
    if worker.state is not State.HELD:
        if job.hung:
            return "hang", "the job hangs"
        return worker.state.value, f"rank {worker.rank} {why_silent(job, worker)}"
    if stop := worker.own_stop:
        if stop.reason == pb.REASON_BREAKPOINT:
            return "breakpoint", f"breakpoint {stop.breakpoint}: {stop.detail}".removesuffix(": ")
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
    step, due = worker.status.position.step, job.plan.step_breakpoint
    if due and due.step <= step:
        return "breakpoint", f"breakpoint {due.id}: " + _asked(due.step, step)
    if job.plan.target:
        return "move", job.note or _asked(job.plan.target, step) * (job.plan.target != step)
    if worker.rank != job.focus and job.workers[job.focus].own_stop:
        return "peer", f"held for rank {job.focus}"
    return "pause", job.note


def _asked(wanted: int, step: int) -> str:
    return f"step {step}" if wanted == step else f"asked for step {wanted}, stopped at {step}"


def _ending(job: Job) -> tuple[str, str]:
    if job.plan.aborted:
        return "aborted", "the job was aborted"
    if lost := [worker.rank for worker in job.workers.values() if worker.state is State.LOST]:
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
