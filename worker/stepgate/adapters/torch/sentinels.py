"""The cheap check before each update, and what to make of it when it trips."""

from collections.abc import Sequence
from math import isfinite
from typing import TYPE_CHECKING

from torch import Tensor

from stepgate.adapters.torch.frame import TorchFrame
from stepgate.adapters.torch.recording import Recording
from stepgate.adapters.torch.tensors import all_finite, is_finite, total
from stepgate.agent.seam import UNKNOWN, Sentinels

if TYPE_CHECKING:
    from stepgate.agent.agent import Agent

MAX_NOTICED = 64


def judge(frame: TorchFrame, weights: Sequence[Tensor], agent: "Agent") -> Sentinels:
    """Check the losses and these weights' gradients."""
    loss = float(sum(frame.losses)) if frame.losses else UNKNOWN
    bad_loss = bool(frame.losses) and not isfinite(loss) and not all_finite(frame.losses)
    gradients = [gradient for weight in weights if (gradient := weight.grad) is not None]
    if not bad_loss and isfinite(total(gradients)):
        return Sentinels(loss)
    spoiled = {id(w) for w in weights if w.grad is not None and not is_finite(w.grad)}
    if not bad_loss and not spoiled:
        return Sentinels(loss)  # Large gradients overflowed their sum.
    variables = frame.weights()
    names = [f"{name}.grad" for name, weight in variables.items() if id(weight) in spoiled]
    names = (["loss"] * bad_loss + names)[:MAX_NOTICED] or ["a gradient"]
    if not agent.trip_is_news:
        return Sentinels(loss, names)

    recording = frame.recording()
    if noticed := _reproduced(recording, spoiled):
        return Sentinels(loss, noticed)
    complete = not frame.replayed or frame.replay().complete
    if not complete and (noticed := _tainted(recording, _last_made(recording))):
        return Sentinels(loss, noticed, note="The replay could not follow it to the loss.")
    exact = complete and (not frame.replayed or frame.is_faithful())
    if frame.sent and (exact or all_finite(frame.sent)) and (complete or not bad_loss):
        return Sentinels(loss, names, infected=True)
    if exact and not bad_loss and any(recording.gradient_parts.values()):
        note = "It was finite after backward(), so look at the code between that and the update."
        return Sentinels(loss, names, note=note)
    # A name that is not in the frame leaves the tracer nothing to blame wrongly.
    return Sentinels(loss, [f"the {names[0].removeprefix('a ')}"], note=" ".join(frame.notes()))


def _reproduced(recording: Recording, spoiled: set[int]) -> list[str]:
    """Return the losses and gradients that are not finite by this rank's own ops."""
    gradients = [
        f"{name}.grad"
        for name, weight in recording.variables.items()
        if id(weight) in spoiled and _tainted(recording, recording.gradient_parts[id(weight)])
    ]
    return (_tainted(recording, recording.losses) + gradients)[:MAX_NOTICED]


def _last_made(recording: Recording) -> list[str]:
    last = [output.name for node in recording.nodes[-1:] for output in node.outputs]
    return recording.model_outputs or last


def _tainted(recording: Recording, names: Sequence[str]) -> list[str]:
    values = recording.values
    return [name for name in names if name in values and not is_finite(values[name])]
