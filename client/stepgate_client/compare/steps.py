"""Compare two traces step by step."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from stepgate_client.api.comparison import Comparison
from stepgate_client.api.report import Examined, count
from stepgate_client.compare.gaps import gap_between
from stepgate_client.compare.ops import OpWalk
from stepgate_client.compare.pairing import Pairing, renamed_weights
from stepgate_client.compare.rounding import rounding_of
from stepgate_client.compare.runs import (
    FORWARD,
    GRADIENT,
    INPUT,
    LOSS,
    OUTPUT,
    UPDATED,
    WEIGHT,
    Item,
    MergedStep,
    TracedRun,
    TraceError,
)
from stepgate_client.compare.variables import Variables
from stepgate_client.compare.wording import DisagreementText, layer_of

DRIFTED = 0.1
"""Once rounding has grown to this in the gradients, a step can show only a gross fault."""
_COLUMNS = {FORWARD: "output", OUTPUT: "output", GRADIENT: "gradient", UPDATED: "weight"}


def compare_traces(
    first: str | os.PathLike[str], second: str | os.PathLike[str], *, exact: bool = False
) -> Comparison:
    """Compare two folders that `stepgate trace` wrote. With `exact`, every bit must agree.

    Raises TraceError if they cannot be compared.
    """
    runs = TracedRun(first), TracedRun(second)
    if runs[0].framework != runs[1].framework:
        raise TraceError(
            f"{runs[0].name} is of a {runs[0].framework} job, and {runs[1].name} of a "
            f"{runs[1].framework} job. Only runs in one framework can be compared."
        )
    shift = _shift(*runs)
    steps = [step for step in runs[0].steps if step + shift in runs[1].steps]
    if not steps:
        raise TraceError(
            f"The traces have no step in common: {_span(runs[0])}, and {_span(runs[1])}. No step "
            "of one begins with the other's weights either. Trace both with the same --steps."
        )
    findings: list[dict[str, Any]] = []
    differences: list[dict[str, Any]] = []
    unseen: dict[str, None] = {}
    variables, renamed, swapped, tensors = Variables(exact=exact), None, False, 0
    for step in steps:
        a, b = runs[0].load(step), runs[1].load(step + shift)
        if renamed is None:
            swapped = _detail(b) > _detail(a)
            renamed = renamed_weights(*((b, a) if swapped else (a, b)))
        pairing = Pairing(*((b, a) if swapped else (a, b)), renamed)
        if exact and (a.ranks, a.micro_batches) != (b.ranks, b.micro_batches):
            raise TraceError(
                f"--exact needs runs that split the batch alike, and {runs[0].name} has "
                f"{_layout(a)} where {runs[1].name} has {_layout(b)}. Leave --exact out."
            )
        walk = OpWalk(pairing, exact=exact)
        if step == steps[0]:
            _require_one_model(walk, swapped)
        tensors += len(walk.gaps)
        differences += _by_layer(walk, step)
        if findings:
            continue
        unseen.update(dict.fromkeys([*a.notes, *b.notes, *_not_compared(walk, step)]))
        found = variables.before_step(walk) or walk.first_fault()
        if found is not None and found.item.role == GRADIENT:
            # The factor that the backward pass was allowed is a fault, since nothing undoes it.
            strict = OpWalk(pairing, exact=exact, rescaled=False)
            found, walk = strict.first_fault() or found, strict
        if (found := found or variables.update(walk)) is not None:
            described = DisagreementText(
                found, walk, [r.name for r in runs], swapped=swapped, exact=exact
            )
            findings.append(described.finding(at_start=step == steps[0]))
    remarks = [
        f"Step {steps[0]} of {runs[0].name} is compared with step {steps[0] + shift} of "
        f"{runs[1].name}, which begins with the same weights."
    ] * bool(shift)
    for run in runs:
        if left := len(run.steps) - len(steps):
            remarks.append(f"{run.name} has {count(left, 'step')} that the other trace has not.")
    examined = Examined(2, sum(run.ranks for run in runs), len(steps), 0, [*remarks, *unseen])
    folders = [run.name for run in runs]
    return Comparison(folders, steps, tensors, exact, examined, findings, differences)


def _span(run: TracedRun) -> str:
    return f"{run.name} has steps {run.steps[0]} to {run.steps[-1]}"


def _layout(step: MergedStep) -> str:
    return f"{count(step.ranks, 'rank')} of {step.micro_batches} micro-batch" + "es" * (
        step.micro_batches > 1
    )


def _detail(step: MergedStep) -> tuple[bool, int]:
    """The guide is the run that is not compiled, or else the one that is split less."""
    return not any(item.facts.opaque for item in step.items), -step.ranks * step.micro_batches


def _shift(a: TracedRun, b: TracedRun) -> int:
    """Return B's number for a step, less A's. A resume that lost its count begins again at 0."""
    start_a, start_b = a.load(a.steps[0]), b.load(b.steps[0])
    shared = [step for step in a.steps if step in b.steps]
    if shared and _same_weights(a.load(shared[0]), b.load(shared[0])):
        return 0
    for step in a.steps if start_b.is_first else ():
        if _same_weights(a.load(step), start_b):
            return start_b.number - step
    for step in b.steps if start_a.is_first else ():
        if _same_weights(start_a, b.load(step)):
            return step - start_a.number
    return 0


def _same_weights(one: MergedStep, other: MergedStep) -> bool:
    renamed, ours = renamed_weights(one, other), one.named(WEIGHT)
    pairs = [(ours.get(renamed.get(name, name)), i) for name, i in other.named(WEIGHT).items()]
    gaps = [(gap_between(a, b, alike=False), a, b) for a, b in pairs if a is not None]
    agree = [g.size <= 2 * max(a.facts.epsilon, b.facts.epsilon) for g, a, b in gaps if g]
    return bool(agree) and all(agree)


def _require_one_model(walk: OpWalk, swapped: bool) -> None:
    pairs = walk.pairing.pairs
    weights = [item for item in walk.pairing.guide.items if item.role == WEIGHT and item.pieces]
    for item in weights:
        if item in pairs and pairs[item].pieces and item not in walk.gaps:
            shapes = [list(each.pieces[0].shape) for each in (item, pairs[item])]
            first, second = shapes[::-1] if swapped else shapes
            raise TraceError(
                f"The runs train different models: {item.name} has the shape {first} in the first "
                f"and {second} in the second. Give both the same sizes."
            )
    if not any(item in walk.gaps for item in weights):
        raise TraceError(
            "The runs have no weight in common, by name, shape or value. Check that both folders "
            "are traces of one model."
        )


def _not_compared(walk: OpWalk, step: int) -> Iterator[str]:
    pairing = walk.pairing
    compared = {each for item in walk.gaps for each in (item, pairing.pairs[item])}
    items = [*pairing.guide.items, *pairing.other.items]
    for role, noun in ((WEIGHT, "weights"), (UPDATED, "updates"), (GRADIENT, "gradients")):
        known = {item.name for item in items if item.role == WEIGHT and item not in compared}
        left = {i.name: None for i in items if i.role == role and i not in compared}
        if names := [name for name in left if role == WEIGHT or name not in known]:
            listed = ", ".join(names[:3]) + ", ..." * (len(names) > 3)
            yield f"These {noun} were seen in one run only, or in neither: {listed}."
    roles = {item.role for item in walk.gaps}
    for role, what in ((INPUT, "The inputs"), (LOSS, "The loss")):
        if role not in roles and (role == LOSS or _both_have(pairing, role)):
            yield f"{what} could not be compared."
    if any(item.facts.opaque and item.role == FORWARD for item in items):
        yield "Compiled code was compared at its boundary only."
    elif any(item.role == FORWARD for item in items) and FORWARD not in roles:
        yield "No op could be lined up, so only the results were compared."
    if walk.usual_gradient > DRIFTED > rounding_of(walk.epsilon).usual and not walk.origins:
        yield "Rounding grew large in the later steps, which so show only gross faults."


def _both_have(pairing: Pairing, role: int) -> bool:
    return all(step.named(role) for step in (pairing.guide, pairing.other))


def _by_layer(walk: OpWalk, step: int) -> list[dict[str, Any]]:
    """Return each layer's largest gaps. A harmless difference inside a module is left out."""
    gaps: dict[str, dict[str, list[tuple[Item, float]]]] = {}
    by_modules = any(item.role == OUTPUT for item in walk.gaps)
    for item in walk.pairing.guide.items:
        gap = walk.gaps.get(item)
        if gap is None or item in walk.negligible or (item.role == FORWARD and by_modules):
            continue
        if item.role == LOSS or (item.role == INPUT and item in walk.matter):
            layer, column = "(inputs)" if item.role == INPUT else "(loss)", "output"
        elif item.role in _COLUMNS:
            layer, column = layer_of(item) or "(model)", _COLUMNS[item.role]
        else:
            continue
        gaps.setdefault(layer, {}).setdefault(column, []).append((item, gap.size))
    return [
        {"layer": layer, "step": step}
        | {column: _largest(found.get(column, [])) for column in ("output", "gradient", "weight")}
        for layer, found in gaps.items()
    ]


def _largest(gaps: list[tuple[Item, float]]) -> float | None:
    """A bias that starts at zero has a large gap for a small difference, so matrices come first."""
    sizes = [size for item, size in gaps if item.axes > 1 or item.role != UPDATED]
    sizes = sizes or [size for _, size in gaps]
    return min(max(sizes), 2.0) if sizes else None
