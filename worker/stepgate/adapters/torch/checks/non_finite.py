"""The sentinels: the cheap check before each update, and whether a trip is a fault."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from math import isfinite
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from stepgate.adapters.drops import KEPT_OUT, Drops
from stepgate.adapters.torch.capture.blame import MAX_NOTICED, blame
from stepgate.adapters.torch.capture.entries import Pass, gave_only_finite
from stepgate.adapters.torch.devices import Number, all_finite, number, readings, squares, total
from stepgate.adapters.torch.frame import TorchFrame
from stepgate.adapters.torch.modes import without_modes
from stepgate.adapters.torch.tensors import blocks, is_finite, widened
from stepgate.agent.interface import UNKNOWN, Observation, Sentinels
from stepgate_common.inspection.explain import EVERY_OP

if TYPE_CHECKING:
    from stepgate.agent.agent import Agent

RUNNING = ("running_mean", "running_var")
_SPARED = "It did not reach this rank's own shard of the weights."
_IN_BACKWARD = "The optimizer steps inside backward(), so it has reached the weights already."
_AT_THE_END = (
    "holds a NaN at the end of training. It reached no loss or gradient, so the step that made it "
    "was not seen."
)
_WATCH_IT = "Check what writes to it. `break NAME if nan` stops at the step."
_TO_SEE_WHERE = (
    "If that is not meant, `run -f has_inf_or_nan` at a console, or `stepgate check --every-op`, "
    "names the op."
)


class Update(NamedTuple):
    """What is known of an update as it is judged."""

    dropped: bool | Tensor = False
    """Whether the job drops it. A fused optimizer is told so by a tensor."""
    scale: float | Tensor = 1.0
    gradients: Sequence[Tensor] | None = None
    """Where they are not the weights' own."""
    applied: bool = False
    """True if it is over, and was not seen."""
    still_scaled: bool = False
    """True if the optimizer is left to divide the gradients by the scale."""


PLAIN = Update()


class NonFinite:
    """Judges each update. Its first read of a device is the step's one sync."""

    def __init__(self, frame: TorchFrame) -> None:
        self._frame = frame
        self._drops = Drops()
        self._watches_sends = True

    def judge(self, agent: Agent, weights: Sequence[Tensor], update: Update) -> Sentinels:
        passes = self._frame.tape.passes
        gradients = update.gradients
        if gradients is None:
            gradients = [gradient for weight in weights if (gradient := weight.grad) is not None]
        summed = 0.0 if update.dropped is True else squares(gradients)
        found_inf, scale = _number(update.dropped), _number(update.scale)
        numbers = self._frame.numbers = self._frame.settings.rate_numbers()
        if isinstance(update.scale, Tensor) or update.scale != 1:
            numbers["loss_scale"] = scale
        readings.fetch()
        known = gradients and not float(found_inf) and not update.applied
        divisor = (float(scale) or 1.0) if update.still_scaled else 1.0
        self._frame.gradients.judged(summed if known else None, divisor)
        counted = [p for p in passes if p.accumulates] or passes
        losses = [float(p.loss) for p in counted if p.loss is not None and not p.discarded]
        loss = sum(losses) if losses else UNKNOWN
        fresh = [p for p in counted if not p.judged and not all_finite([p.loss])]
        shipped, self._frame.shipped = self._frame.shipped, []
        sent_bad = bool(shipped) and self._watches_sends and not all_finite(shipped)
        try:
            if not all(all_finite(each.applied) for each in counted):
                return self._too_late(
                    agent, Sentinels(loss, ["loss" if fresh else "a gradient"]), fresh
                )
            if float(found_inf):
                return self._dropped(agent, Sentinels(loss), fresh, float(scale))
            self._drops.applied()
            spoiled = not isfinite(summed) and not all(map(is_finite, gradients))
            spared = bool(self._frame.reduced_by) and not (
                spoiled or all(each.judged or all_finite(each.sent) for each in counted)
            )
            if spoiled or fresh or sent_bad:
                trip = Sentinels(loss, spared=spared)
                return self._applied(agent, trip, fresh, spoiled, sent_bad)
            if spared:
                return self._warning(Sentinels(loss, ["a gradient"], spared=True), [], _SPARED)
            return Sentinels(loss)
        finally:
            for each in passes:
                each.judged = True

    def left_in_weights(self, agent: Agent) -> Observation | None:
        """At the end, look at every element once: samples cover few, and some reach no loss."""
        for name in () if agent.has_met_nan else weights_with_nan(self._frame):
            unseen = Observation("non_finite", name, f"{name} {_AT_THE_END}", _WATCH_IT)
            return in_running_statistics(name) or unseen
        return None

    def _dropped(self, agent: Agent, trip: Sentinels, bad: list[Pass], scale: float) -> Sentinels:
        trip = trip._replace(bad=["loss" if bad else "a gradient"])
        if self._drops.dropped(agent.step, scale):
            since = self._drops.since
            note = f"Every update since step {since} was dropped; this is from step {agent.step}."
            return self._explained(agent, trip._replace(since=since, note=note), bad)
        if not bad and scale > 1:
            return trip._replace(bad=())  # The scale is finding its level.
        return self._explained(agent, trip, bad) if agent.hunting else self._warning(trip, bad)

    def _applied(
        self, agent: Agent, trip: Sentinels, bad: list[Pass], spoiled: bool, sent_bad: bool
    ) -> Sentinels:
        live = [each for each in bad if not each.discarded]
        names = ["loss"] * bool(live or (not spoiled and bad)) + (
            self._spoiled() if spoiled else []
        )
        trip = trip._replace(bad=names or ["a gradient"], only_loss=not spoiled)
        # A loss of NaN whose gradients were finite all along is one that nothing has dealt with.
        repaired = all(not all_finite([each.probe]) for each in live)
        if not spoiled and not sent_bad and repaired and not (agent.hunting and live):
            return self._warning(trip, bad)
        verdict = self._explained(agent, trip, live, sent_bad)
        if not (spoiled or live) and (verdict.infected or verdict.unexplained or verdict is trip):
            self._watches_sends = verdict is trip  # What it sends is no gradient, but a mask.
            return Sentinels(trip.loss)
        return verdict

    def _too_late(self, agent: Agent, trip: Sentinels, bad: list[Pass]) -> Sentinels:
        """A replay would read the spoiled weights, so only a live trace can explain it."""
        if self._is_traced(self._frame.tape.passes):
            return self._explained(agent, trip, bad)
        if not bad and gave_only_finite(self._frame.tape.passes):
            return trip._replace(infected=True, via=self._frame.reduced_by)
        return trip._replace(unexplained=True, note=_IN_BACKWARD, remedy=EVERY_OP)

    def _is_traced(self, passes: list[Pass]) -> bool:
        return any(each.trace is not None and self._frame.is_enough(each.trace) for each in passes)

    def _explained(
        self, agent: Agent, trip: Sentinels, bad: list[Pass], sent_bad: bool = False
    ) -> Sentinels:
        if not agent.trip_is_news:
            return trip
        with without_modes(kernels=True), agent.replays.replaying():
            return blame(self._frame, trip, suspect=self._suspect(bad), sent_bad=sent_bad)

    def _warning(self, trip: Sentinels, bad: list[Pass], note: str = KEPT_OUT) -> Sentinels:
        """A replay runs the script's code, so there is none for a step that the job handles."""
        frame, trip = self._frame, trip._replace(dropped=True, note=note)
        passes = bad or frame.tape.passes
        if self._is_traced(passes):
            return blame(frame, trip, suspect=self._suspect(bad), sent_bad=False)
        frame.info.micro_batches = frame.tape.micro_batches()
        frame.info.micro_batch = self._suspect(bad)
        if not bad and gave_only_finite(passes):
            return trip._replace(infected=True, via=frame.reduced_by, remedy=_TO_SEE_WHERE)
        return trip._replace(unexplained=True, remedy=_TO_SEE_WHERE)

    def _suspect(self, bad: list[Pass]) -> int | None:
        found = self._frame.tape.suspect()
        return bad[0].micro_batch if bad and found is None else found

    def _spoiled(self) -> list[str]:
        parts = ((each.name, each.gradient()) for each in self._frame.trained)
        names = (f"{name}.grad" for name, part in parts if part and not is_finite(part.values))
        return list(islice(names, MAX_NOTICED))


def weights_with_nan(frame: TorchFrame) -> list[str]:
    """Name the first few, running statistics included. An Inf may be meant, as in a mask."""
    parts = {
        each.name: part.values
        for each in (*frame.trained, *frame.running)
        if (part := each.value())
    }
    if isfinite(total(parts.values())):  # One wait for the device, if all is well.
        return []
    names = (
        name
        for name, values in parts.items()
        if any(widened(block).isnan().any() for block in blocks(values))
    )
    return list(islice(names, MAX_NOTICED))


def in_running_statistics(name: str) -> Observation | None:
    """Describe a NaN in that variable, if it is one that a forward pass writes."""
    if not name.endswith(RUNNING):
        return None
    message = (
        f"{name} holds a NaN, from this or an earlier step, so eval() will give NaN. A forward "
        "pass writes it, even if the job then drops the step."
    )
    fix = "Keep bad batches from the model, or put its buffers back when a step is dropped."
    return Observation("non_finite", name, message, fix)


def _number(value: bool | float | Tensor) -> Number:
    found = number(value) if isinstance(value, Tensor) else float(value)
    return 0.0 if found is None else found
