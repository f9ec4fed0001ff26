"""A PyTorch step, open to inspection: from a live recording if there is one, else by replay."""

from collections.abc import Mapping, Sequence
from math import isclose, isfinite
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepgate.adapters.torch import bundle
from stepgate.adapters.torch.modes import Site, stack_of
from stepgate.adapters.torch.names import Names
from stepgate.adapters.torch.recording import Recording, is_opaque, output_of, variable_node
from stepgate.adapters.torch.replay import Replay
from stepgate.adapters.torch.replicas import Replicas
from stepgate.adapters.torch.tape import Kind, Tape
from stepgate.adapters.torch.tensors import (
    from_numpy,
    is_finite,
    is_whole,
    local,
    rebuilt,
    sample,
    storage_of,
    tensors_in,
    to_numpy,
)
from stepgate.agent.seam import LiveFrame
from stepgate_protos.errors import StepgateError, UnavailableError
from stepgate_protos.frame import Array, Node, Role, RunInfo

MAX_BATCH_TENSORS = 12
MAX_SUMMED = 2**20
_GRADIENT = ".grad"
_COMPILED = (
    "Under torch.compile, ops inside compiled code cannot be stopped at. Calls of modules are "
    "replayed uncompiled; code outside them, such as a loss function, is not shown."
)


class TorchFrame(LiveFrame):
    """The step in progress, or at a gate the one just ended. The session keeps it up to date."""

    def __init__(self, names: Names, replicas: Replicas) -> None:
        self.info = RunInfo()
        self.step = 0
        self.trained: list[Tensor] = []
        self.update_site: Site = []
        self.update_kind = ""
        self.compiled = False
        self.at_op = False
        """Whether the live recording is reporting an op."""
        self.output: Any = None
        self._names = names
        self._replicas = replicas
        self._weights: tuple[Any, dict[str, Tensor], list[str]] = None, {}, []
        self.start_step()

    def start_step(self) -> None:
        self.tape = Tape()
        self.live: Recording | None = None
        self.live_is_whole = False
        self.losses: list[Any] = []
        """What each backward pass since the last update began from, unscaled."""
        self.sent: list[Any] = []
        """A total of what this rank gave to each reduction of gradients; NaN if not known."""
        self.earlier: dict[Tensor, Tensor] = {}
        self.batch: Any = None
        self.has_gradients = self.updated = False
        self._replay: Replay | None = None

    def release(self) -> None:
        """Drop the replay, which is true of one stop only."""
        self._replay = None

    def weights(self) -> dict[str, Tensor]:
        return self._names.weights()

    def replay(self) -> Replay:
        if self._replay is None:
            self._replay = Replay(self.tape, self._names)
            self._replay.run(self.earlier)
        return self._replay

    def recording(self) -> Recording:
        live = self.live
        self.replayed = live is None or not (self.at_op or self.live_is_whole)
        return self.replay().recording if self.replayed or live is None else live

    def nodes(self) -> Sequence[Node]:
        recording = self.recording()
        shown = {node.name for node in recording.nodes}
        nodes = [variable_node(n, t) for n, t in recording.variables.items() if n not in shown]
        nodes += [node for node in recording.nodes if node.type != "Gradient"]
        gradients = self._gradients(recording)
        if self.update_kind and not self.at_op:
            gradients.append(self.update_node([node.name for node in gradients]))
        hidden = self.compiled or (self.replayed and not self.replay().complete)
        self.info.partial = self.at_op or hidden or not self.has_gradients
        self.info.loss = recording.losses[-1] if recording.losses else ""
        self.info.feeds = [node.name for node in nodes if node.role is Role.INPUT]
        self.info.fetches = recording.losses or recording.model_outputs
        return nodes + gradients

    def update_node(self, gradients: Sequence[str] = ()) -> Node:
        inputs = [*self._trained_by_name(), *gradients]
        node = Node("update", self.update_kind, Role.UPDATE, inputs)
        node.stack = stack_of(self.update_site)
        node.why_not = "" if self.updated else "the optimizer has not stepped yet"
        return node

    def read(self, tensor: str) -> Array:
        recording = self.recording()
        value = recording.current.get(tensor, recording.variables.get(tensor))
        if value is None and (value := self._live_gradient(recording, tensor)) is None:
            value = recording.values.get(tensor)
        if value is None:
            raise UnavailableError("not kept, since the run's values pass the memory limit")
        with torch._C.DisableTorchFunction():
            return to_numpy(value)

    def write(self, tensor: str, value: Array, *, dry_run: bool = False) -> None:
        recording = self.recording()
        target = recording.current.get(tensor, recording.variables.get(tensor))
        if target is None and not self.updated:
            target = self._live_gradient(recording, tensor)
        if target is None:
            raise StepgateError(
                f"{tensor} has been used already. Stop just after it is made, with `break` or "
                "`until`, and set it there."
            )
        if not is_whole(target) or target.is_sparse:
            raise StepgateError(f"{tensor} is sharded or sparse, so it cannot be set.")
        flowing = tensor.startswith("backward/")
        if not flowing and (0 in target.stride() and target.numel() > 1):
            raise StepgateError(f"{tensor} repeats another tensor's memory. Set that one.")
        if tensor in recording.current and not flowing:
            for name, variable in recording.variables.items():
                if storage_of(variable) == storage_of(target):
                    raise StepgateError(f"{tensor} is a view of {name}. Set {name}.")
        if dry_run:
            return
        with torch._C.DisableTorchFunction(), torch.inference_mode(target.is_inference()):
            new = from_numpy(value, target.dtype).to(target.device)
            if flowing:  # Several edges of the graph may share one gradient.
                recording.current[tensor] = new
            else:
                target.data.copy_(new)
        if tensor in recording.values:
            recording.values[tensor] = new

    def profile(self) -> Mapping[str, float]:
        return Replay.timed(self.tape, self._names, self.earlier)

    def save(self) -> bytes:
        return bundle.save(self.tape, self._names, self.earlier, self.step)

    def notes(self) -> Sequence[str]:
        recording = self.recording()
        notes = list(recording.notes)
        opaque = [path or "the model" for path, m in self._names.modules() if is_opaque(m)]
        if self.compiled:
            notes.append(_COMPILED)
        elif opaque and not self.replayed:
            notes.append(f"No stop is possible inside {opaque[0]}, which is shown as one op.")
        if self.replayed and self.replay().complete and not self.is_faithful():
            changed = "the weights have been updated since" if self.updated else "it is not exact"
            notes.append(f"The replay's values differ from the run's own: {changed}.")
        if not self.tape.entries:
            notes.append("No op has run in this step yet. `step` or `stepi` runs some.")
        return notes

    def is_faithful(self) -> bool:
        """Whether the replay came to the losses that the run did."""
        replayed = [float(loss) for loss in self.replay().losses if loss.numel() == 1]
        ran = [float(loss) for loss in self.tape.roots]
        return len(ran) == len(replayed) and all(
            isclose(a, b, rel_tol=1e-4) or not (isfinite(a) or isfinite(b))
            for a, b in zip(ran, replayed, strict=True)
        )

    def results(self) -> Sequence[tuple[str, Array]]:
        with torch._C.DisableTorchFunction():
            if all(map(is_finite, tensors_in(self.output))):
                return ()
            values = [to_numpy(tensor) for tensor in tensors_in(self.output)]
        return list(zip(self.recording().model_outputs, values, strict=False))

    def weight_names(self) -> Sequence[str]:
        self._trained_by_name()
        return self._weights[2]

    def sample_weight(self, name: str, limit: int) -> Array:
        return sample(self._weights[1][name], limit)

    def sample_batch(self, limit: int) -> Sequence[Array]:
        """Ranks may share the model's arguments, and differ in the labels or rows they pick."""
        others = [entry for entry in self.tape.needed() if entry.kind is not Kind.MODEL]
        given = [(entry.args, entry.kwargs) for entry in others]
        weights = {id(weight) for weight in self.trained}
        found = {id(t): t for t in tensors_in((self.batch, given)) if id(t) not in weights}
        if not found:
            return ()
        arrays: list[Array] = []
        rebuilt(given, lambda value: arrays.extend(_choice(value, limit)))
        arrays += [sample(e.random_state[0], limit) for e in others if e.random_state][:1]
        for tensor in list(found.values())[:MAX_BATCH_TENSORS]:
            values = local(tensor)
            arrays.append(sample(values, limit))
            if limit < values.numel() <= MAX_SUMMED:  # A sample of sparse data may be all zeros.
                arrays.append(to_numpy(values.sum()))
        return arrays

    def replica_group(self) -> str:
        return self._replicas.group()

    def _trained_by_name(self) -> dict[str, Tensor]:
        key = self._names.version, id(self.trained), self._replicas.splits_model
        if self._weights[0] != key:
            trained = {id(weight) for weight in self.trained}
            named = {n: w for n, w in self._names.weights().items() if id(w) in trained}
            self._weights = key, named, self._replicas.shared(named)
        return self._weights[1]

    def _live_gradient(self, recording: Recording, name: str) -> Tensor | None:
        weight = recording.variables.get(name.removesuffix(_GRADIENT))
        if not name.endswith(_GRADIENT) or weight is None or not self.has_gradients:
            return None
        return weight.grad if weight.is_leaf else None

    def _gradients(self, recording: Recording) -> list[Node]:
        """A gradient reads as it is now, so whatever changed it since backward is part of it."""
        recorded = {node.name: node for node in recording.nodes if node.type == "Gradient"}
        role = Role.COLLECTIVE if self.sent else Role.BACKWARD
        nodes, stack = [], stack_of(self.update_site)
        for name, weight in recording.variables.items():
            name += _GRADIENT
            if (value := self._live_gradient(recording, name)) is None:
                nodes += [recorded[name]] if name in recorded else []
                continue
            parts = recording.gradient_parts[id(weight)]
            nodes.append(Node(name, "Gradient", role, parts, [output_of(name, value)], stack=stack))
        return nodes


def _choice(value: Any, limit: int) -> list[Array]:
    """Return an argument that may pick rows, as an array."""
    if isinstance(value, np.ndarray):
        return [value.flat[:limit]]
    return [np.array(repr(value))] if isinstance(value, int | slice | range) else []
