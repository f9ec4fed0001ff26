"""Commands that move about in a recording: `stops` and `goto`, and the stacks it kept."""

from stepgate_common.errors import StepgateError
from stepgate_common.recording.reader import RecordedStop
from stepgate_common.wording import name_ranks
from stepgate_server.commands import views
from stepgate_server.commands.blocks import Block, Row, plural, record, table, text, tree
from stepgate_server.commands.call import Call
from stepgate_server.commands.handlers.moving import report
from stepgate_server.commands.parsing import read_word
from stepgate_server.commands.table import ALL, PAGE, command, whole_number
from stepgate_server.core.recorded import RecordedJob


def _recorded(call: Call) -> RecordedJob:
    if not isinstance(job := call.job(), RecordedJob):
        raise StepgateError(
            f"`{call.name}` is for recordings: make one with `stepgate serve --dir DIR`, "
            "and open it with `stepgate open DIR`."
        )
    return job


def _step(stop: RecordedStop) -> int:
    return next(iter(stop.runs.values())).status.position.step


def _row(job: RecordedJob, stop: RecordedStop) -> Row:
    status = next(iter(stop.runs.values())).status
    at = status.stop.location
    return {
        "stop": stop.id,
        "attempt": stop.attempt,
        "step": status.position.step,
        "run": status.position.run,
        "on": name_ranks(stop.runs),
        "op": status.stop.op or None,
        "at": views.short_place(at.file, at.line) if at.file else None,
        "time": stop.time,
        "shown": stop.id == job.stop_number,
        "bad": stop.evidence,
    }


@command("stops", "execution", options=[PAGE, ALL], examples=["stops"])
async def stops(call: Call) -> list[Block]:
    """List the stops in a recording, and say what it dropped to stay within its size."""
    job = _recorded(call)
    shown, more = call.page(job.stops)
    columns = ["stop", *["attempt"] * bool(job.attempt), "step", "run", "on", "op", "at", "shown"]
    title = f"{plural(len(job.stops), 'stop')} of {job.name}"
    blocks = [table("stops", [_row(job, stop) for stop in shown], columns, title), *more]
    dropped = job.recording.dropped()
    return [*blocks, record("dropped", dict(dropped), "This recording dropped" * bool(dropped))]


@command("goto", "execution", "STOP | step N", examples=["goto 3", "goto step 120"], words=(1, 2))
async def goto(call: Call) -> list[Block]:
    """Go to a stop in a recording: by its number, or the last one at or before a step."""
    job = _recorded(call)
    *kind, word = (word.lower() for word in call.words)
    if kind not in ([], ["stop"], ["step"]):
        raise StepgateError("Usage: goto STOP | step N")
    number = read_word("`goto`", word, whole_number)
    if kind == ["step"]:
        fitting = sorted((stop for stop in job.stops if _step(stop) <= number), key=_step)
    else:
        fitting = [stop for stop in job.stops if stop.id == number]
    if not fitting:
        raise StepgateError("The recording has no such stop. `stops` lists those that it has.")
    job.go_to(stop := fitting[-1])
    if call.context.rank not in stop.runs:
        call.context.ClearField("rank")
    missed = kind == ["step"] and _step(stop) != number
    return report(call, job) + [text(f"Step {number} itself was not recorded.", "note")] * missed


def recorded_stacks(call: Call, job: RecordedJob) -> list[Block]:
    """What `stacks` shows on a recording: where the ranks were at each finding that says so."""
    rank, rows = call.options["rank"], list[Row]()
    kept = [(f, s) for f in job.findings for s in f.stacks if rank is None or rank in s.ranks]
    if not kept:
        whose = "" if rank is None else f" of rank {rank}"
        raise StepgateError(
            f"The recording has no stacks{whose}: they are kept at a hang or a crash. "
            "`findings` shows what it has."
        )
    shown, more = call.page(kept, max(len(stack.frames) for _, stack in kept) + 2)
    for finding, stack in shown:
        facts = [stack.process, f"{finding.kind} at step {finding.step}"]
        facts += [f"calling {stack.calling}"] * bool(stack.calling)
        head = {"name": name_ranks(stack.ranks), "detail": " · ".join(filter(None, facts))}
        blamed = finding.HasField("rank") and finding.rank in stack.ranks
        rows.append({"depth": 0, **head, "bad": blamed, "ranks": list(stack.ranks)})
        rows += views.frame_rows(stack.frames)
    return [tree("stacks", rows), *more]
