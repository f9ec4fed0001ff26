"""Turn what a worker saw go wrong into findings."""

from collections.abc import Sequence

from stepgate.agent import rows
from stepgate.agent.interface import MicroBatch, Observation, Sentinels
from stepgate.agent.signals import signals
from stepgate.agent.spikes import Spike
from stepgate.agent.usercode import raise_stack, user_stack, with_text
from stepgate_common.findings import EVALUATION
from stepgate_common.frame import Location, Node, Role
from stepgate_common.inspection.explain import MAX_INPUTS, SUM_OVERFLOWED
from stepgate_common.inspection.inspector import Inspector
from stepgate_protos.v1.finding_pb2 import Finding

MAX_MESSAGE = 1000
_PHASES = {Role.INPUT: "input", Role.BACKWARD: "backward", Role.UPDATE: "update"}


def non_finite(inspector: Inspector, sentinels: Sentinels, step: int) -> Finding:
    """Explain tripped sentinels. Whatever becomes of the replay, the trip itself is reported."""
    finding = _explained(inspector, sentinels, step)
    finding.message = f"{finding.message} {sentinels.note}".strip()
    if sentinels.since is not None:
        finding.step = min(finding.step, sentinels.since)
    return finding


def _explained(inspector: Inspector, sentinels: Sentinels, step: int) -> Finding:
    subject = sentinels.bad[0]
    finding = Finding(kind="non_finite", step=step, subject=subject, evidence="observed")
    if sentinels.infected:
        finding.secondary, finding.phase, finding.via = True, "backward", sentinels.via
        until = sentinels.via or "all-reduce"
        finding.message = f"{subject} was finite on this rank until the {until}."
        finding.fix = sentinels.remedy or SUM_OVERFLOWED
        return finding
    if sentinels.unexplained:
        info = inspector.frame.info
        finding.MergeFrom(Finding(micro_batch=info.micro_batch, micro_batches=info.micro_batches))
        finding.message, finding.fix = f"{subject} holds a NaN or an Inf.", sentinels.remedy
        finding.evidence = "observed" if sentinels.dropped else "not_reproduced"
        return finding
    try:
        origin = inspector.origin(sentinels.bad)
        outcome = "a replay of the step did not make one again"
    except Exception as error:
        signals.let_through(error)
        origin, outcome = None, f"the step could not be replayed ({error!s:.200})"
    if sentinels.remedy and not (origin and origin.node.role is Role.INPUT):
        finding.message, finding.fix = f"{subject} holds a NaN or an Inf.", sentinels.remedy
        _locate(finding, user_stack())
    elif origin is not None:
        finding = inspector.finding(origin)
    else:
        finding.evidence = "not_reproduced"
        finding.message = f"{subject} holds a NaN or an Inf, but {outcome}."
        finding.fix = "Stop where it is born: `break * if nan or inf`, then run the job again."
        _locate(finding, user_stack())
    return finding


def in_evaluation(
    step: int, batches: Sequence[MicroBatch], stack: Sequence[Location], *, warning: bool
) -> Finding:
    finding = Finding(kind="non_finite", step=step, subject=EVALUATION, warning=warning)
    finding.evidence = "observed" if warning else "not_reproduced"
    finding.message = "The model returned a NaN in a call with no gradients, such as a validation."
    finding.fix = "`break if nan` at a console stops at the op that makes it."
    rows.name_whole(finding, batches)
    finding.whole_batch &= not any(each.at_fault for each in batches)
    _locate(finding, stack)
    return finding


def loss_spike(spike: Spike, batches: Sequence[MicroBatch], step: int) -> Finding:
    finding = Finding(kind="loss_spike", step=step, subject="loss", warning=True)
    finding.evidence, finding.excess = "observed", spike.loss - spike.usual
    finding.message = f"The loss was {spike.loss:.4g}, where about {spike.usual:.4g} was usual."
    finding.fix = (
        f"`batch step {step}` and `layers step {step}` show that step. If its data is sound, look "
        "at the updates just before it: `plot grad_norm`, `plot learning_rate`."
    )
    if (part := rows.of_spike(finding, spike, batches)) is not None:
        count = len(finding.rows.indices or finding.rows.names) + finding.rows.omitted
        total = sum(len(each.rows or ()) for each in batches)
        finding.message += f" {count:,} of the {total:,} rows made {min(part, 1):.0%} of it."
        finding.fix = f"Look at those rows of the dataset. {finding.fix}"
    return finding


def is_device_error(error: BaseException) -> bool:
    """Whether this is a kernel's failure, which comes out at whichever call next waits."""
    text = str(error)[:MAX_MESSAGE]
    named = type(error).__name__ == "AcceleratorError" or text.startswith(
        ("CUDA error", "HIP error")
    )
    return named and "out of memory" not in text


def may_block_device(error: BaseException) -> bool:
    """Whether a read from the device may now fail, or wait behind a collective for ever."""
    return is_device_error(error) or type(error).__name__.startswith("Dist") or "NCCL" in str(error)


def exception(
    error: BaseException, step: int, node: Node | None, inspector: Inspector | None
) -> Finding:
    """Describe an error, and the op that raised it if that is known."""
    kind = type(error).__name__
    traced = getattr(vars(error).get("ag_error_metadata"), "cause_message", "")
    text = traced.removeprefix(f"{kind}: ")
    text = str(text or getattr(error, "message", None) or error).strip()
    finding = Finding(
        kind="exception",
        step=step,
        subject=kind,
        message=f"{kind}: {text}"[:MAX_MESSAGE].encode(errors="replace").decode(),
        evidence="observed",
        fix="Look at the values that this line was given: `locals` lists them, and `up` goes out.",
    )
    _locate(finding, (node and node.stack) or raise_stack(error) or user_stack())
    if is_device_error(error):
        finding.fix = (
            "A device reports an error some time after the kernel that made it, so this line may "
            "be innocent. Run again with CUDA_LAUNCH_BLOCKING=1. After an assert, check the "
            "range of indices and labels."
        )
    elif node is not None and inspector is not None:
        finding.op, finding.phase = node.name, _PHASES.get(node.role, "forward")
        finding.fix = f"Compare the op's inputs with what it expects: `ni {node.name}`."
        known = [name for name in node.inputs if name in inspector.index.producer]
        finding.inputs.extend(inspector.stats(name) for name in known[:MAX_INPUTS])
    return finding


def observed(observation: Observation, step: int) -> Finding:
    finding = Finding(
        kind=observation.kind,
        step=step if observation.step is None else observation.step,
        phase=observation.phase,
        subject=observation.subject,
        message=observation.message,
        fix=observation.fix,
        evidence="observed",
    )
    _locate(finding, [observation.location] if observation.location else [])
    return finding


def _locate(finding: Finding, stack: Sequence[Location]) -> None:
    if stack:
        finding.location.CopyFrom(with_text(stack[0]))
