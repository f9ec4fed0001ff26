"""Find the micro-batch that shows a NaN, and say what it proves: whose NaN it is, and whose not."""

from collections.abc import Sequence
from contextlib import closing

from stepgate.adapters.torch.capture.entries import Pass, gave_only_finite
from stepgate.adapters.torch.capture.recorder import HANDED_ON
from stepgate.adapters.torch.capture.shown import Shown
from stepgate.adapters.torch.capture.step import Step
from stepgate.adapters.torch.devices import all_finite
from stepgate.adapters.torch.distributed.groups import world_size
from stepgate.adapters.torch.tensors import is_finite
from stepgate.agent.interface import Sentinels
from stepgate_common.frame import Role
from stepgate_common.inspection.explain import EVERY_OP

MAX_NOTICED = 64
_IN_BETWEEN = (
    "Every backward op was finite, so look at hooks on the weights, and at the code between "
    "backward() and the update."
)
_NOT_REPEATED = (
    "A replay gives finite gradients, so it came from code that a replay does not run or repeat: "
    "a gradient hook, or the code between backward() and the update."
)
_NOBODY = (
    "If no rank made it, the sum overflowed, or the code between backward() and the update made it."
)
_ONLY_COMPILED = (
    "The same step is finite when it runs uncompiled, so only the compiled code makes it, or the "
    "random numbers that compiled code draws."
)
_COMPILED_FIX = (
    "Try TORCH_COMPILE_DISABLE=1. If the job is then sound, compile smaller parts to find the one, "
    "and report it to PyTorch."
)
_STOOD_IN = (
    "Other ranks had gone on, so the replay used this rank's shards in place of theirs, and "
    "this op is likely but not certain."
)
_LIKELY = "The replay {} and came to another loss, so this op is likely but not certain."


def blame(step: Step, trip: Sentinels, *, suspect: int | None, sent_bad: bool) -> Sentinels:
    """Choose what the stop shows, and return the sentinels to trace in it.

    `suspect` is the first micro-batch that the monitor knows to be bad. `sent_bad` says that a
    gradient which went to another stage of a pipeline is, or one that went to a later pass.
    """
    passes = [each for each in step.tape.passes if not each.discarded]
    if traced := [each for each in passes if each.trace is not None and step.is_enough(each.trace)]:
        views = (step.live_view(each.trace) for each in traced)
        shown = next((v for v in views if _noticed(v, sent_bad)), None)
        shown, theirs = shown or step.live_view(traced[-1].trace), False
    else:
        shown, theirs = _replayed(step, suspect, sent_bad)
    if not sent_bad and HANDED_ON in shown.graph().unseen.values():
        return blame(step, trip, suspect=None, sent_bad=True)
    step.show(shown)
    step.info.micro_batch = suspect if shown.obstacle else step.info.micro_batch
    own = [each for each in passes if shown.micro_batch in (None, each.micro_batch)]
    lost = shown.replayed and bool(own) and not any(each.entry for each in own)
    noticed = [] if lost else _noticed(shown, sent_bad)
    if noticed and not shown.differs:
        return trip._replace(bad=noticed)
    if noticed and shown.stood_in:
        return trip._replace(bad=noticed, note=f"{_STOOD_IN} {trip.note}".strip())
    if noticed and (shown.trace.has_compiled or step.weights_moved):
        why = "runs uncompiled" if shown.trace.has_compiled else "has weights updated since"
        return trip._replace(bad=noticed, note=f"{_LIKELY.format(why)} {trip.note}".strip())
    if shown.obstacle and not lost and (noticed := _last_seen(shown)):
        note = f"The replay could not follow it to the loss: {shown.obstacle}."
        return trip._replace(bad=noticed, note=f"{note} {trip.note}".strip())
    return _not_found(step, trip, shown, passes, theirs or (lost and world_size() > 1))


def _replayed(step: Step, suspect: int | None, sent_bad: bool) -> tuple[Shown, bool]:
    """Return the replay to show, and whether its micro-batch was another rank's choice."""
    with closing(step.peers(suspect)) as peers:
        # A loss can be NaN with finite gradients, and then no other rank has cause to stop.
        peers.may_stand_in = not all_finite(each.loss for each in step.tape.passes)
        chosen = suspect
        if world_size() > 1 and peers.roster().HasField("micro_batch"):
            chosen = peers.roster().micro_batch
        tape, first, last = step.tape, None, None
        numbers = [] if chosen is None else [chosen]
        if suspect is None and (chosen is None or any(each.is_bad for each in tape.passes)):
            numbers += [number for number in range(tape.micro_batches()) if number != chosen]
        for number in numbers:
            sound = chosen is None and tape.is_known_finite(number)
            if sound and ((last is not None and not peers.used) or world_size() < 2):
                continue
            last = step.replay(number, peers)
            telling = last.obstacle or last.differs or _noticed(last, sent_bad)
            first = first or (last if telling and not sound else None)
            # Other ranks that replay with this one need it for as long as they go on.
            if (chosen is not None or (first and peers.failed)) if peers.used else first:
                break
        theirs = chosen != suspect and (first is None or first.micro_batch == chosen)
        return first or last or step.replay(None, peers), theirs


def _noticed(shown: Shown, sent_bad: bool) -> list[str]:
    """Return the losses and gradients that are not finite by what this rank computed."""
    records = shown.trace.records
    found = [name for name in shown.trace.losses if records.named[name].summary.is_bad]
    for name, parts in records.gradients.items():
        if len(found) < MAX_NOTICED and any(part.summary.is_bad for part in parts):
            live = records.variables[name].gradient()
            kept = live is not None and not is_finite(live.values)
            found += [f"{name}.grad"] if kept else shown.gradient_parts(name)
    if sent_bad:
        nodes = [node for node in shown.graph().nodes if node.role is Role.BACKWARD]
        read = {name for node in nodes for name in node.inputs}
        ends = (output.name for node in nodes for output in node.outputs if output.name not in read)
        found += filter(shown.graph().is_bad, ends)
    return found[:MAX_NOTICED]


def _last_seen(shown: Shown) -> list[str]:
    """In a replay that stopped short, return a NaN in the batch or in the last thing made."""
    graph = shown.graph()
    inputs = [node for node in graph.nodes if node.role is Role.INPUT and node.repeats]
    names = [output.name for node in (*graph.nodes[-1:], *inputs) for output in node.outputs]
    values = [*shown.trace.outputs, *(graph.values[name] for name in names if name in graph.values)]
    return graph.names_of(each for each in values if each.summary.has_nan and not each.doubt)


def _not_found(
    step: Step, trip: Sentinels, shown: Shown, passes: Sequence[Pass], theirs: bool
) -> Sentinels:
    """This rank's own ops were not seen to make it."""
    compiled = shown.replayed and shown.trace.has_compiled
    own_loss = not all_finite(each.loss for each in passes)
    exact = not (shown.obstacle or shown.differs or compiled)
    shared = any(each.reduced for each in passes) or step.is_spread
    # Nothing from another rank can have spoiled what it gave to the first reduction.
    gave_bad = not all_finite(next((each.sent[:1] for each in passes if each.reduced), ()))
    if not gave_bad and (
        theirs or (shared and not own_loss and (exact or gave_only_finite(passes)))
    ):
        return trip._replace(infected=True, via=step.reduced_by, remedy=_NOBODY)
    if exact and not own_loss and shown.trace.records.gradients:
        step.reproduced, step.info.micro_batch, step.info.micro_batches = (
            not shown.replayed,
            None,
            0,
        )
        note = _NOT_REPEATED if shown.replayed else _IN_BETWEEN
        if not shared:
            return trip._replace(note=f"{note} {trip.note}".strip())
        return trip._replace(unexplained=True, note=f"{note} {trip.note}".strip(), remedy=EVERY_OP)
    remedy = EVERY_OP
    if shown.obstacle:
        note = f"The step cannot be replayed to its end: {shown.obstacle}."
    elif compiled:
        note, remedy = _ONLY_COMPILED, _COMPILED_FIX
    elif shown.differs:
        note = "A replay of the step came to another loss, so it shows nothing of where."
    else:
        note = "No backward pass that was seen made it."
        remedy = "Look at the code that sets the gradients."
    return trip._replace(unexplained=True, note=f"{note} {trip.note}".strip(), remedy=remedy)
