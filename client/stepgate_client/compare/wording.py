"""Tell where two runs part, and why, as a `runs_differ` finding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from stepgate_client.compare.gaps import Gap
from stepgate_client.compare.ops import Disagreement, OpWalk, changed_settings
from stepgate_client.compare.runs import (
    BACKWARD,
    BUFFER,
    FORWARD,
    GRADIENT,
    INPUT,
    LOSS,
    OUTPUT,
    STATE,
    UPDATED,
    VARIABLES,
    WEIGHT,
    Item,
    MergedStep,
)

MAX_LISTED = 6
_PHASES = {INPUT: "input", BACKWARD: "backward", GRADIENT: "backward", UPDATED: "update"}
_SEED = "Seed every generator before the model is built"
_RESUMED = "A checkpoint must also hold"


class Reason(NamedTuple):
    cause: str
    message: str
    fix: str


class RunSide(NamedTuple):
    """One run's part in a difference."""

    folder: str
    step: MergedStep
    item: Item


def layer_of(item: Item) -> str:
    """The module that an op is in, or that a weight belongs to."""
    if item.role in (WEIGHT, BUFFER, GRADIENT, UPDATED, STATE):
        name = (item.facts.module or item.name).removesuffix(":0")
        return name.rpartition("/" if "/" in name else ".")[0]
    return item.facts.module


class DisagreementText:
    """A is the first run that was named, and B the second. Either may be the guide."""

    def __init__(
        self,
        found: Disagreement,
        walk: OpWalk,
        folders: Sequence[str],
        *,
        swapped: bool,
        exact: bool,
    ) -> None:
        pairing, gap = walk.pairing, found.gap
        sides = [(pairing.guide, found.item), (pairing.other, pairing.pairs[found.item])]
        self.a, self.b = (
            RunSide(folder, *side)
            for folder, side in zip(folders, sides[::-1] if swapped else sides, strict=True)
        )
        self._found, self._walk, self._swapped, self._exact = found, walk, swapped, exact
        self._ratio = self._oriented(gap)

    def _oriented(self, gap: Gap) -> float:
        return 1 / gap.ratio if self._swapped and gap.ratio else gap.ratio

    def finding(self, *, at_start: bool) -> dict[str, Any]:
        """`at_start` says that this is the first step that both traces have."""
        found, item = self._found, self.b.item
        cause, message, fix = self._reason(at_start)
        # Compiled code is blamed as a whole, and otherwise the op that was seen.
        fitting = [
            each for each in (item, self.a.item) if each.facts.opaque == (cause == "compiled")
        ]
        shown = fitting[0] if fitting else item
        named = {GRADIENT: f"{item.name}.grad", STATE: item.name.rstrip(".")}
        subject = named.get(item.role, shown.name)
        if item.role == STATE and not item.facts.op and self.a.item.facts.op:
            subject = self.a.item.name
        at, role = (
            item.at or self.a.item.at,
            {"data": INPUT, "update": UPDATED}.get(cause, item.role),
        )
        return {
            "kind": "runs_differ",
            "cause": cause,
            "rank": found.gap.rank,
            "step": self.a.step.number,
            "phase": "start" if role in VARIABLES else _PHASES.get(role, "forward"),
            "module": layer_of(shown) or None,
            "subject": subject,
            "op": shown.name if shown.role in (FORWARD, BACKWARD) else None,
            "file": at.file if at else None,
            "line": at.line if at else None,
            "source": at.text if at else None,
            "difference": found.gap.size if math.isfinite(found.gap.size) else None,
            "rounding": found.limit,
            "message": message,
            "fix": fix,
            "evidence": "observed",
            "consequences": self._consequences(),
            "warning": False,
            "runs": [_side_row(label, side) for label, side in (("A", self.a), ("B", self.b))],
        }

    def _consequences(self) -> list[str]:
        walk = self._walk
        losses = [(i, gap) for i, gap in walk.gaps.items() if i.role == LOSS and i in walk.origins]
        told = [
            f"The loss differs by {_size(gap)}."
            for i, gap in losses[:1]
            if i is not self._found.item
        ]
        gradients = [item for item in walk.gaps if item.role == GRADIENT]
        if count := sum(item in walk.origins for item in gradients):
            told.append(f"{count:,} of {len(gradients):,} gradients differ.")
        return told

    @property
    def _by(self) -> str:
        gap, limit = self._found.gap, self._found.limit
        if math.isinf(gap.size):
            has = "A" if any(piece.nan for piece in self.a.item.pieces) else "B"
            return f"in that only {has}'s has a NaN"
        if not gap.size:
            return "in some bits"
        within = f", where rounding explains {limit:.1g}" * (gap.size > limit > 1e-10)
        return f"by {_size(gap)}{within}"

    def _reason(self, at_start: bool) -> Reason:
        a, b = self.a.item, self.b.item
        if UPDATED in (a.role, b.role):
            return self._update()
        if a.role in VARIABLES:
            return self._variable() if at_start else self._between_steps()
        if a.facts.random or b.facts.random:
            return self._random(b.name)
        if INPUT in (a.role, b.role):
            return self._data()
        if reason := self._uncompared_upstream():
            return reason
        if a.role == GRADIENT:
            return self._gradient()
        if a.facts.opaque or b.facts.opaque:
            return self._compiled()
        return self._op()

    def _variable(self) -> Reason:
        a, b, walk = self.a, self.b, self._walk
        if not (a.step.is_first or b.step.is_first):
            return Reason(
                "earlier",
                f"{b.item.name} already differs {self._by}, as the first step that both traces "
                "have begins. The runs parted before it.",
                "Trace earlier steps of both, with --steps.",
            )
        if a.item.role == STATE:
            empty = [n for n, side in (("A", a), ("B", b)) if not side.item.rms]
            what = f"{empty[0]}'s optimizer begins with none" if len(empty) == 1 else ""
            what = what or f"{b.item.name} differs {self._by}"
            return Reason(
                "optimizer_state",
                f"The weights agree, but the optimizer's state does not: {what}.",
                f"{_RESUMED} the optimizer's state. Load it after the optimizer is made.",
            )
        gaps = [gap for item, gap in walk.gaps.items() if item.role == a.item.role]
        count = max(1, sum(gap.size > self._found.limit for gap in gaps))
        kind = "weights" if a.item.role == WEIGHT else "buffers"
        resumed = a.step.number or b.step.number
        return Reason(
            "weights",
            f"The runs begin with other {kind}: {count:,} of {len(gaps):,} differ, the first being "
            f"{b.item.name}, {self._by}.",
            "Check that the checkpoint is of this step, and that all of it is loaded."
            if resumed
            else f"{_SEED}, and build its layers in the same order; or load the same weights.",
        )

    def _between_steps(self) -> Reason:
        name = self.b.item.name
        return Reason(
            "weights",
            f"{name} differs {self._by}. No update did that: the step before wrote to it in some "
            "other way.",
            f"Look for code that changes {name} in place, such as a clamp or a running average.",
        )

    def _random(self, name: str) -> Reason:
        a, b = self.a.step, self.b.step
        message = f"{name} draws other random numbers."
        if self.b.item.role == INPUT:
            message = f"The random state differs: {name} is another key."
        elif not self._walk.pairing.alike or self.a.item.facts.opaque != self.b.item.facts.opaque:
            return Reason(
                "random_state",
                f"{message} It must, in compiled code or a batch that is split differently.",
                "Turn dropout and other noise off in both runs, and trace them again.",
            )
        elif changed := self._settings():
            return Reason("op", f"{name} has other settings: {changed}.", "Make them the same.")
        elif a.random_state != b.random_state:
            message += " The random state already differed as the step began."
        elif any(a.random_state):
            message += " The state agreed as the step began, so one run has drawn more since."
        resumed = a.is_first != b.is_first
        fix = f"{_RESUMED} each generator's state." if resumed else f"{_SEED}."
        return Reason("random_state", message, fix)

    def _rows(self) -> str:
        a, b = self.a.step.rows, self.b.step.rows
        if a is None or b is None or set(a) == set(b):
            return ""
        return f" A trains on rows {_listed(a)}, and B on rows {_listed(b)}."

    def _data(self) -> Reason:
        item = self.b.item if self.b.item.role == INPUT else self.a.item
        if item.facts.op == "Unrecorded code":
            return Reason(
                "unknown",
                f"{item.name} differs {self._by}. It was computed where the trace does not see.",
                "Look at the code that makes it, before the first call of the model.",
            )
        rows, known = self._rows(), None not in (self.a.step.rows, self.b.step.rows)
        same = " The batches have the same rows, so they are ordered or prepared in another way."
        resumed = self.a.step.is_first != self.b.step.is_first
        return Reason(
            "data",
            f"The data differs: the input {item.name} does, {self._by}.{rows or same * known}",
            f"{_RESUMED} the place in the data, and the state of its shuffle."
            if resumed
            else "Give both runs the same order and preparation: seed the sampler, the loader's "
            "workers and any augmentation.",
        )

    def _uncompared(self, side: RunSide) -> list[Item]:
        """Return the tensors on the way to this one that have no twin, nearest first."""
        walk, found = self._walk, list[Item]()
        compared = {each for item in walk.gaps for each in (item, walk.pairing.pairs[item])}
        pending, seen = list(side.item.inputs), {side.item}
        while pending:
            if (item := pending.pop(0)) not in seen and item not in compared:
                seen.add(item)
                found.append(item)
                pending += item.inputs
        return found

    def _uncompared_upstream(self) -> Reason | None:
        before = [self._uncompared(side) for side in (self.a, self.b)]
        if drawn := [item for items in before for item in items if item.facts.random]:
            return self._random(drawn[0].name)
        inputs = [
            [item for item in items if item.role == INPUT and item.size > 1] for items in before
        ]
        name = self.b.item.name
        if not all(inputs) or (
            self.a.step.rows is not None and self.b.step.rows is not None and not self._rows()
        ):
            return None
        if rows := self._rows():
            fix = "Give both runs the same batches, of the same size."
            return Reason("data", f"The data differs.{rows}", fix)
        shapes = [", ".join(str(list(p.shape)) for p in each[-1].pieces[:4]) for each in inputs]
        return Reason(
            "unknown",
            f"{name} differs {self._by}. The cause may be the data, or lie anywhere before this: "
            f"{inputs[1][-1].name} cannot be lined up, with shapes {shapes[0]} in A and "
            f"{shapes[1]} in B.",
            "Give both runs batches of the same total size, padded to the same length.",
        )

    def _settings(self) -> str:
        changed = changed_settings(self.a.item, self.b.item)[:MAX_LISTED]
        return "; ".join(f"{key} is {a} in A and {b} in B" for key, a, b in changed)

    def _split(self) -> str:
        """Name what the ratio is the number of, if it is that of ranks or micro-batches."""
        a, b = self.a.step, self.b.step
        for step, ratio in ((b, self._ratio), (a, 1 / (self._ratio or math.inf))):
            counts = {"ranks": step.ranks, "micro-batches": step.micro_batches}
            for noun, count in counts.items():
                if count > 1 and any(
                    math.isclose(ratio, r, rel_tol=0.02) for r in (count, 1 / count)
                ):
                    run = "B" if step is b else "A"
                    if ratio > 1:
                        return f" {run} sums over its {count} {noun} where it should average."
                    return f" {run} divides by its {count} {noun} once too often."
        return ""

    def _gradient(self) -> Reason:
        a, b, walk = self.a.item, self.b.item, self._walk
        if not (a.rms and b.rms):
            return Reason(
                "gradient",
                f"{b.name} gets no gradient in {'B' if a.rms else 'A'}.",
                "Look for a detach(), a no_grad() or a frozen weight in that run.",
            )
        if changed := self._settings():
            message = f"The gradients differ {self._by}: {changed}."
            return Reason("optimizer_settings", message, "Clip both runs alike.")
        gaps = [g for i, g in walk.gaps.items() if i.role == GRADIENT and i not in walk.negligible]
        alike = sum(math.isclose(self._oriented(g), self._ratio, rel_tol=0.02) for g in gaps)
        if self._found.gap.is_scaling:
            return Reason(
                "gradient",
                f"The loss and the backward pass agree, but {alike:,} of {len(gaps):,} gradients "
                f"are {self._ratio:.4g} times as large in B when the optimizer gets them."
                + self._split(),
                "Divide the gradients once by the number of ranks and micro-batches: DDP and FSDP "
                "average over ranks, and all_reduce sums.",
            )
        return Reason(
            "gradient",
            f"The ops agree, but the gradient of {b.name} that the optimizer gets differs "
            f"{self._by}.",
            "Look at what happens to it after backward(): its reduction over ranks, a missing "
            "zero_grad(), or a hook.",
        )

    def _update(self) -> Reason:
        name, unseen = self.b.item.name, self.b.item.facts.opaque
        if self.a.item.role != self.b.item.role:
            run = "A" if self.a.item.role == UPDATED else "B"
            return Reason(
                "update",
                f"{name} is in the optimizer of only {run}.",
                "Give both optimizers the same weights.",
            )
        if changed := self._settings():
            message = f"The optimizer's settings for {name} differ: {changed}."
            fix = "Make them the same. After a resume, load the scheduler's state too."
            return Reason("optimizer_settings", message, fix)
        agreed = "The inputs, the weights and the loss" if unseen else "The gradients"
        if self._found.gap.is_scaling:
            return Reason(
                "update",
                f"{agreed} agree, but the update of {name} is {self._ratio:.4g} times as large in "
                f"B.{self._split() * unseen}",
                "Compare the learning rates"
                + ", and how the gradients are averaged" * unseen
                + ".",
            )
        return Reason(
            "update",
            f"{agreed} agree, but the update of {name} differs {self._by}.",
            "Compare the optimizers, and their state" + ", and the backward pass" * unseen + ".",
        )

    def _compiled(self) -> Reason:
        whole = self.b.item.role == LOSS
        return Reason(
            "compiled",
            f"The {'step' if whole else 'compiled code'} is given the same inputs and weights, and "
            f"{'the loss' if whole else 'its result'} differs {self._by}. Its ops are not seen.",
            "Compare the code of the model and of the loss."
            if whole
            else "To find the op, trace both runs with TORCH_COMPILE_DISABLE=1. If they then "
            "agree, the compiled code computes something else.",
        )

    def _op(self) -> Reason:
        a, b, gap = self.a.item, self.b.item, self._found.gap
        if a.facts.received:
            message = f"What {b.name} gets from another rank differs {self._by}."
            return Reason("unknown", message, "The runs parted on the rank that sent it.")
        if a.role == LOSS and gap.is_scaling and (split := self._split()):
            message = f"The loss is {self._ratio:.4g} times as large in B.{split}"
            return Reason("loss", message, "Divide each micro-batch's loss by their number, once.")
        if gap.summed and b.size == 1:
            return Reason(
                "loss",
                f"{b.name} differs {self._by}, from inputs that agree. A mean of means is not "
                "the mean of the whole batch, if its parts count different numbers of targets, as "
                "with padding.",
                "Sum the loss in each micro-batch and rank, and divide by the number of targets in "
                "the whole batch.",
            )
        chains = [[side.item, *self._uncompared(side)] for side in (self.a, self.b)]
        kinds = [[i.facts.op for i in reversed(c) if i.role in (FORWARD, BACKWARD)] for c in chains]
        if kinds[0] != kinds[1] and not self._settings():
            ours, theirs = (_listed(each) if each else "nothing" for each in kinds)
            return Reason(
                "op",
                f"From inputs that agree, A computes {ours} and B computes {theirs}. The results "
                f"differ {self._by}.",
                "Compare the two lines.",
            )
        what = f"What {b.name} returns" if b.role == OUTPUT else f"The result of {b.name}"
        message = f"{what} differs {self._by}, from inputs that agree."
        if changed := self._settings():
            return Reason("op", f"{message} Its {changed}.", "Make them the same.")
        if a.facts.sketch.dtype != b.facts.sketch.dtype:
            dtypes = f" It is {a.facts.sketch.dtype} in A and {b.facts.sketch.dtype} in B."
            return Reason("op", message + dtypes, "Give both runs the same precision.")
        if self._exact and gap.size < 100 * self._walk.epsilon and len(kinds[0]) == 1:
            return Reason(
                "not_deterministic",
                f"{b.name} gives other bits for the same inputs: its result differs {self._by}.",
                "Ask the framework for deterministic ops, as torch.use_deterministic_algorithms"
                "(True) does, and use the same devices and number of threads.",
            )
        return Reason("op", message, "Compare the arguments on the two lines.")


def _size(gap: Gap) -> str:
    return f"{gap.size:.2g} of its norm" if math.isfinite(gap.size) else "a NaN"


def _listed(things: Sequence[Any]) -> str:
    more = len(things[MAX_LISTED:])
    return ", ".join(map(str, things[:MAX_LISTED])) + f" and {more:,} more" * bool(more)


def _side_row(label: str, side: RunSide) -> dict[str, Any]:
    at, facts = side.item.at, side.item.facts
    return {
        "run": label,
        "dir": side.folder,
        "step": side.step.number,
        "name": facts.name,
        "file": at.file if at else None,
        "line": at.line if at else None,
        "source": at.text if at else None,
        "settings": dict(sorted(facts.settings.items())),
    }
