"""A PyTorch step, open to inspection: from a live trace if there is one, else by replay."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from stepgate.adapters.torch import _internals, samples
from stepgate.adapters.torch.capture import bundle
from stepgate.adapters.torch.capture.recorder import variable_node
from stepgate.adapters.torch.capture.records import Value
from stepgate.adapters.torch.capture.sandbox import Stopwatch
from stepgate.adapters.torch.capture.shown import Shown
from stepgate.adapters.torch.capture.summaries import Summaries, Summary
from stepgate.adapters.torch.capture.trace import is_opaque
from stepgate.adapters.torch.capture.values import Values
from stepgate.adapters.torch.distributed.replicas import Replicas
from stepgate.adapters.torch.distributed.shards import Part, Weight, part_of
from stepgate.adapters.torch.history.frame import RecordedStep
from stepgate.adapters.torch.history.settings import Rate
from stepgate.adapters.torch.modes import without_modes
from stepgate.adapters.torch.names import ModelNames
from stepgate.adapters.torch.optimizers import Optimizers
from stepgate.adapters.torch.sites import stack_of
from stepgate.adapters.torch.steps.machine import StepMachine
from stepgate.adapters.torch.tensors import (
    dtype_name,
    from_numpy,
    is_finite,
    local,
    storage_of,
    tensors_in,
    to_numpy,
)
from stepgate.agent.interface import Samples
from stepgate_common.errors import NoValueError, StepgateError
from stepgate_common.frame import Array, Attribute, Node, Output, Role
from stepgate_common.tensors.stats import summarise
from stepgate_protos.v1.tensor_pb2 import TensorStats

_GRADIENT = ".grad"
_NOT_STEPPED = "the optimizer has not stepped yet"
_NOT_BEGUN = "the last step is over, and the next has not begun"
_COMPILED = "No stop is possible inside compiled code. A replay runs it uncompiled, and shows it."


class TorchFrame(RecordedStep):
    """Answers the agent's questions about a step."""

    def __init__(
        self, names: ModelNames, optimizers: Optimizers, machine: StepMachine, replicas: Replicas
    ) -> None:
        super().__init__(names, optimizers, machine)
        self._replicas = replicas
        self._shared: tuple[Any, dict[str, Weight]] = None, {}

    # Its ops.

    def nodes(self) -> Sequence[Node]:
        shown, info = self.shown(), self.info
        with without_modes(kernels=True):
            gradients, graph = self._gradient_nodes(shown), shown.graph()
            read = {node.name for node in graph.nodes}
            unread = (each for name, each in self.variables().items() if name not in read)
            nodes = [
                *(variable_node(each, self._names) for each in unread),
                *graph.nodes,
                *gradients,
            ]
        if self.update_kind and not self.at_op:
            nodes.append(self.update_node([node.name for node in gradients]))
        taken = {node.name for node in nodes}
        nodes += [node for node in self.optimizer_nodes() if node.name not in taken]
        hidden = shown.obstacle or (shown.trace.has_compiled and not shown.replayed)
        info.partial = self.at_op or bool(hidden) or not self.has_gradients
        info.loss = shown.trace.losses[-1] if shown.trace.losses else ""
        info.feeds = [node.name for node in nodes if node.role is Role.INPUT]
        info.fetches = shown.trace.losses or graph.names_of(shown.trace.outputs)
        return nodes

    def update_node(self, gradients: Sequence[str] = ()) -> Node:
        inputs = [*(each.name for each in self.trained), *gradients]
        node = Node("update", self.update_kind, Role.UPDATE, inputs)
        node.stack = stack_of(self.update_site)
        if not self.updated:
            node.why_not = _NOT_STEPPED if self.tape.entries else _NOT_BEGUN
        return node

    def optimizer_nodes(self) -> list[Node]:
        nodes = []
        with without_modes(kernels=True):
            for name, tensor in self._optimizer_tensors().items():
                if (part := part_of(tensor)) is not None:
                    kind = "Optimizer state" if "." in name else "Learning rate"
                    nodes.append(node := _state_node(name, kind, Role.VARIABLE, part))
                    node.attributes = {**node.attributes, Attribute.UNLISTED: "only on request"}
        return nodes

    def _optimizer_tensors(self) -> dict[str, Tensor]:
        """Such as `learning_rate` and `fc.weight.exp_avg`."""
        if self._optimizer_values is None:
            rates = {
                name: torch.as_tensor(
                    rate.value,
                    device=getattr(rate.value, "device", "cpu"),
                    dtype=getattr(rate.value, "dtype", torch.float64),
                )
                for name, rate in self.settings.rates().items()
            }
            state = self.settings.state(self.trained)
            self._optimizer_values = rates | {f"{name}.{key}": t for name, key, t in state}
        return self._optimizer_values

    def gradient_node(self, name: str, part: Part) -> Node:
        return _state_node(name + _GRADIENT, "Gradient", Role.BACKWARD, part)

    def _gradient_nodes(self, shown: Shown) -> list[Node]:
        """A gradient reads as it is now, so whatever changed it since backward is part of it."""
        reduced = self.is_spread or any(each.reduced for each in self.tape.passes)
        nodes, stack = [], stack_of(self.update_site)
        for name in self.variables():
            parts = shown.gradient_parts(name)
            if (part := self._live(name + _GRADIENT)) is not None:
                node = self.gradient_node(name, part)
                node.role = Role.COLLECTIVE if reduced else Role.BACKWARD
            elif len(parts) == 1 and (value := shown.graph().values.get(parts[0])):
                output = Output(name + _GRADIENT, dtype_name(value.dtype), value.shape)
                node = Node(output.name, "Gradient", Role.BACKWARD, (), [output])
                node.attributes = {"of": "this micro-batch on this rank, before any reduction"}
            else:
                continue
            node.inputs, node.stack = parts, stack
            nodes.append(node)
        return nodes

    def notes(self) -> Sequence[str]:
        shown = self.shown()
        notes = list(shown.trace.notes)
        if shown.obstacle:
            notes.append(f"The run cannot be replayed to its end: {shown.obstacle}.")
        elif shown.stood_in:
            notes.append("Other ranks' shards were missing, so these are not the run's own values.")
        elif shown.differs:
            changed = "the weights have been updated since" if self.updated else "it is not exact"
            notes.append(f"The replay's values differ from the run's own: {changed}.")
        opaque = [path or "the model" for path, m in self._names.modules() if is_opaque(m)]
        if shown.trace.has_compiled:
            notes.append(_COMPILED)
        elif opaque and not shown.replayed:
            notes.append(f"No stop is possible inside {opaque[0]}, which is shown as one op.")
        if not self.tape.entries:
            notes.append("No op has run in this step yet. `step` or `stepi` runs some.")
        return notes

    # Its values.

    def variables(self) -> dict[str, Weight]:
        if self.at_op and self.live is not None:
            return self.live.records.variables
        if self._variables is None:
            self._variables = {each.name: each for each in self._names.variables()}
        return self._variables

    def _live(self, name: str) -> Part | None:
        """Return a variable or a gradient, as it is now."""
        variables = self.variables()
        if name in variables:
            if (part := variables[name].value()) is None:
                raise NoValueError("it has no values here")
            return part
        if not name.endswith(_GRADIENT) and not self._is_op(name):
            return part_of(self._optimizer_tensors().get(name))
        weight = variables.get(name.removesuffix(_GRADIENT))
        return weight.gradient() if weight is not None and self.has_gradients else None

    def _is_op(self, name: str) -> bool:
        """The script may give a tensor of its own the name of a learning rate."""
        trace = self._shown.trace if self._shown and not self.at_op else self.live
        return "/" in name or (trace is not None and name in trace.records.named)

    def _value(self, name: str) -> Value:
        """Return what the trace knows of a tensor."""
        if self.at_op and self.live is not None and name in self.live.records.named:
            value = self.live.records.named[name]
        else:
            shown = self.shown()
            if name.endswith(_GRADIENT) and (
                parts := shown.gradient_parts(name[: -len(_GRADIENT)])
            ):
                name = parts[0]
            if name not in shown.graph().values:
                raise NoValueError(shown.graph().unseen.get(name, "this run did not make it"))
            value = shown.graph().values[name]
        if value.summary.parts is None:
            late = "its collective had not finished when the run last read it"
            raise NoValueError("its memory is not written yet" if value.is_empty else late)
        return value

    def summary(self, tensor: str) -> TensorStats:
        with without_modes(kernels=True):
            if (part := self._live(tensor)) is None:
                value = self._value(tensor)
                return value.summary.stats(tensor, value.dtype, value.shape, value.shard)
            if part.values.is_sparse:
                return summarise(tensor, to_numpy(part.values))
            with _internals.unobserved():
                found = Summaries().fill(Summary(), part.values)
            return found.stats(tensor, part.values.dtype, part.values.shape, part.shard)

    def is_kept(self, tensor: str) -> bool:
        with without_modes(kernels=True):
            return self._at_hand(tensor) is not None

    def _at_hand(self, name: str) -> Tensor | None:
        if (part := self._live(name)) is not None:
            return part.values
        value = self._value(name)
        if self.live is not None and name in self.live.current:
            return part.values if (part := part_of(self.live.current[name])) else None
        if (kept := self.shown().trace.records.values.get(value)) is not None:
            return kept
        again = self._fetched.trace.records if self._fetched else None
        twin = again.named.get(value.name) if again else None
        return again.values.get(twin) if again and twin and _alike(value, twin) else None

    def _tensor(self, name: str) -> Tensor:
        """Return a tensor's values, replaying the step again if they were not kept."""
        if (found := self._at_hand(name)) is not None:
            return found
        value = self._value(name)
        if not value.name or value.variable is not None:
            raise NoValueError("only its summary is kept, since it lies inside an op")
        shown, self._fetched = self.shown(), None
        micro_batch = shown.micro_batch if shown.replayed else self._latest()
        self._fetched = self._replay_alone(micro_batch, Values(value.name))
        if (found := self._at_hand(name)) is None:
            why = self._fetched.obstacle or "a replay gives other values"
            raise NoValueError(f"only its summary was kept, and {why}. Stop at it with `until`")
        return found

    def read(self, tensor: str) -> Array:
        with without_modes(kernels=True):
            return to_numpy(self._tensor(tensor))

    def take(self, tensor: str, indices: Sequence[Array]) -> Array:
        with without_modes(kernels=True):
            values = self._tensor(tensor)
            values = values.to_dense() if values.is_sparse else values
            grid = torch.meshgrid(*map(torch.tensor, indices), indexing="ij") if indices else ()
            return to_numpy(values[tuple(each.to(values.device) for each in grid)])

    def write(self, tensor: str, value: Array, *, dry_run: bool = False) -> None:
        current = self.live.current if self.live is not None else {}
        with without_modes(kernels=True):
            kept = not self._is_op(tensor) and tensor in self._optimizer_tensors()
            if kept and (rate := self.settings.rates().get(tensor)) is not None:
                return self._set_rate(rate, float(value.item()), dry_run=dry_run)
            variable = kept or tensor in self.variables()
            part = self._live(tensor) if variable or not self.updated else None
            if (part := part or part_of(current.get(tensor))) is None:
                raise StepgateError(
                    f"{tensor} has been used already. Stop just after it is made, with `break` or "
                    "`until`, and set it there."
                )
            target, flowing = part.values, tensor.startswith("backward/")
            if part.shard is not None or target.is_sparse:
                raise StepgateError(f"{tensor} is sharded or sparse, so it cannot be set.")
            if not flowing and (0 in target.stride() and target.numel() > 1):
                raise StepgateError(f"{tensor} repeats another tensor's memory. Set that one.")
            for name, each in self.variables().items() if tensor in current and not flowing else ():
                if storage_of(each.tensor) is storage_of(target):
                    raise StepgateError(f"{tensor} is a view of {name}. Set {name}.")
            if dry_run:
                return
            with torch.inference_mode(target.is_inference()):
                new = from_numpy(value, target.dtype).to(target.device)
                if flowing:  # Several edges of the graph may share one gradient.
                    current[tensor] = new
                else:
                    target.data.copy_(new)
            if self.live is not None and tensor in self.live.records.named:
                self.live.guarded(self.live.records.replace, tensor, new if flowing else target)

    def _set_rate(self, rate: Rate, value: float, *, dry_run: bool) -> None:
        if not 0 <= value < math.inf:
            raise StepgateError(f"A learning rate is a number from 0, not {value:g}.")
        if not dry_run:
            self.settings.set_rate(rate, value)
            self._optimizer_values = None

    def bad_along(self, tensor: str, axis: int) -> Sequence[int] | None:
        along = self._value(tensor).bad_along
        return along[axis] if axis < len(along) else None

    def profile(self) -> Mapping[str, float]:
        micro_batch = self._latest()
        with closing(self.peers(micro_batch)) as peers:
            self.replay(micro_batch, peers, Values(room=0), stopwatch := Stopwatch(peers))
        return stopwatch.seconds

    def save(self) -> bytes:
        micro_batch = self._shown.micro_batch if self._shown and self.replayed else self._latest()
        return bundle.save(
            lambda box, values: self._replay_alone(micro_batch, values, box), self.step
        )

    # Evidence for the rules.

    def results(self) -> Sequence[tuple[str, Array]]:
        with without_modes(kernels=True):
            if all(map(is_finite, tensors_in(self.output))):
                return ()
            values = [to_numpy(t) for t in tensors_in(self.output) if local(t) is not None]
        shown = self.shown()
        names = chain(shown.graph().names_of(shown.trace.outputs), repeat(""))
        return list(zip(names, values, strict=False))

    def weight_names(self) -> Sequence[str]:
        key = id(self.trained), self._replicas.splits_model, len(self._replicas.in_graph)
        if self._shared[0] != key:
            shared = set(self._replicas.shared(self.trained))
            self._shared = key, {each.name: each for each in self.trained if each.name in shared}
        return list(self._shared[1])

    def forget_weights(self) -> None:
        self._shared, self.updating = (None, {}), ()

    def sample_weight(self, name: str, limit: int) -> Array:
        if (reading := samples.of_weight(self._shared[1][name], limit)) is None:
            raise NoValueError("it has no values here")
        return to_numpy(reading.get())

    def request_samples(
        self, names: Sequence[str], limit: int, *, of_batch: bool
    ) -> Callable[[], Samples | None]:
        weights = {name: samples.of_weight(self._shared[1][name], limit) for name in names}
        of_batch &= self._replicas.tensor_parallel is None  # Those ranks rightly share one.
        batch = samples.of_batch(self.tape, self.batch, self.trained, limit) if of_batch else []
        return samples.awaited(weights, batch)

    def replica_group(self) -> str:
        return self._replicas.group()

    def data_group(self) -> str:
        return self._replicas.sharing_shards()


def _state_node(name: str, kind: str, role: Role, part: Part) -> Node:
    shape = tuple(part.values.shape if part.shard is None else part.shard.shape)
    output = Output(name, dtype_name(part.values.dtype), shape)
    facts = {} if part.shard is None else {Attribute.PLACEMENT.value: part.shard.placement}
    return Node(name, kind, role, (), [output], attributes=facts)


def _alike(one: Value, other: Value) -> bool:
    """Whether a second replay made the same tensor, but for rounding."""
    if one.shape != other.shape or other.summary.parts is None:
        return False
    a, b = (each.summary.stats("", each.dtype, each.shape, None) for each in (one, other))
    close = all(math.isclose(x, y, rel_tol=1e-2, abs_tol=1e-4 * a.norm) for x, y in _pairs(a, b))
    return close and (a.nan, a.pos_inf, a.neg_inf) == (b.nan, b.pos_inf, b.neg_inf)


def _pairs(a: TensorStats, b: TensorStats) -> list[tuple[float, float]]:
    return [(a.min, b.min), (a.max, b.max), (a.norm, b.norm)]
