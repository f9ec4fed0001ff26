"""Go through a model again, layer by layer and then backwards, changing no variable."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import keras
from keras import ops, tree

from stepgate.adapters.compiled.frame import LOSS
from stepgate.adapters.compiled.replay_values import ReplayValues
from stepgate.adapters.keras import _internals
from stepgate.adapters.keras.backends.base import KerasBackend, Values
from stepgate.adapters.keras.tensors import is_float, output_of, size_of
from stepgate.adapters.unique_names import UniqueNames
from stepgate.agent.usercode import is_user_file
from stepgate_common.frame import Location, Node, Role

GRADIENTS = "gradients/"
MAX_WRAPPERS = 8
Interceptor = Callable[[Callable[..., Any], Any, Any, Any], Any]


def defined_at(thing: Any) -> tuple[Location, ...]:
    """Return where the script defined a layer's or a loss's code, if it did."""
    for _ in range(MAX_WRAPPERS):
        code = getattr(inspect.unwrap(getattr(thing, "call", thing)), "__code__", None)
        if code is not None and is_user_file(code.co_filename):
            return (Location(code.co_filename, code.co_firstlineno, code.co_name),)
        # A Lambda layer, a loss made of a function, and an activation.
        inner = (getattr(thing, name, None) for name in ("function", "fn", "activation"))
        if (thing := next(filter(callable, inner), None)) is None:
            break
    return ()


def _training(function: Callable[..., Any]) -> dict[str, bool]:
    """Return the argument that tells a function that it is training, if it takes one."""
    return {"training": True} if "training" in inspect.signature(function).parameters else {}


@contextmanager
def _intercepting(interceptor: Interceptor) -> Iterator[None]:
    """Route this thread's calls of layers and ops through `interceptor`."""
    original, thread = keras.Operation.__call__, threading.get_ident()

    def call(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(operation, *args, **kwargs)
        return interceptor(original, operation, args, kwargs)

    keras.Operation.__call__ = call
    try:
        yield
    finally:
        keras.Operation.__call__ = original


@dataclass
class _LayerCall:
    """A layer that is being called, and the tensors that its own code has had in hand."""

    layer: Any
    path: str
    tensors: list[str]
    weights: list[str]
    stack: tuple[Location, ...]
    children: int = 0


@dataclass
class _InputOffset:
    """A float input of a layer. Zeros added to it get its gradient."""

    tensor: str
    place: int
    zeros: Any
    gradient: Any = None


@dataclass
class _LayerNode:
    node: Node
    weights: list[str]
    offsets: list[_InputOffset] = field(default_factory=list)


class LayerReplay:
    """One step's layers, its loss and its gradients, from the values before the step."""

    def __init__(
        self,
        backend: KerasBackend,
        variables: Sequence[str],
        values: Values,
        replay_values: ReplayValues,
        stack: tuple[Location, ...],
    ) -> None:
        """`variables` names `values`. `stack` stands for any layer that is Keras's own."""
        self.loss_inputs: list[str] = []
        self._backend, self._variables, self._values = backend, variables, values
        self._replay_values, self._stack = replay_values, stack
        self._weight_names = dict(zip(map(id, backend.variables), variables, strict=True))
        self._known: dict[int, tuple[str, Any]] = {}  # The tensor is held so that its id stays its.
        self._calls: list[_LayerCall] = []
        self._made: list[_LayerNode] = []
        self._offsets: dict[int, list[_InputOffset]] = {}
        self._serial = 0
        self._names = UniqueNames()

    def run(self, batch: Any, inputs: Mapping[str, Any]) -> list[Node]:
        self._names = UniqueNames([LOSS, *inputs, *self._variables])
        self._known = {id(value): (name, value) for name, value in inputs.items()}
        self._calls = [_LayerCall(None, "", list(inputs), [], self._stack)]
        with self._backend.isolated():
            loss = self._loss(batch, self._values, self._record)
            self._replay_values.add(LOSS, loss, size_of(loss))
            # A NaN in x that the model fills in must not be blamed for the loss's own.
            read = dict.fromkeys(self._calls[0].tensors)
            self.loss_inputs = [
                name for name in read if name.split("/")[0] != "x" or name not in inputs
            ]
            return [*(made.node for made in self._made), *self._backward(batch)]

    def _loss(self, batch: Any, values: Values, interceptor: Interceptor) -> Any:
        model, self._serial = self._backend.model, 0
        x, y, weight = keras.utils.unpack_x_y_sample_weight(batch)
        mapping = list(zip(self._backend.variables, values, strict=True))
        with keras.StatelessScope(mapping, collect_losses=True, initialize_variables=False):
            with _intercepting(interceptor):
                made = model(x, **_training(model.call))
            loss = model.compute_loss(x, y, made, weight, **_training(model.compute_loss))
        return ops.sum(loss)

    def _record(self, original: Callable[..., Any], layer: Any, args: Any, kwargs: Any) -> Any:
        self._serial += 1
        serial, caller, leaves = self._serial, self._calls[-1], tree.flatten((args, kwargs))
        tensors = {n: leaf for n, leaf in enumerate(leaves) if self._backend.is_concrete(leaf)}
        # A layer called with no value is inside a traced loop. An RNN's cell may be, so an RNN is
        # one op on every backend.
        looping = not tensors or isinstance(caller.layer, keras.layers.RNN)
        if looping or not isinstance(layer, keras.Layer):
            return original(layer, *args, **kwargs)
        self._node(caller, list(tensors.values()))
        inputs = {place: self._known[id(tensor)][0] for place, tensor in tensors.items()}
        path = f"{caller.path}/{layer.name}" if len(self._calls) > 2 else layer.name
        own = [self._weight_names.get(id(variable)) for variable in layer.variables]
        stack = (*defined_at(layer), *caller.stack)
        call = _LayerCall(layer, path, [*inputs.values()], [name for name in own if name], stack)
        self._calls.append(call)
        try:
            result = original(layer, *args, **kwargs)
        finally:
            self._calls.pop()
        outputs = list(filter(self._backend.is_concrete, tree.flatten(result)))
        made = self._node(call, outputs, whole=not call.children)
        if made is not None and not call.children:
            made.offsets = self._offsets[serial] = [
                _InputOffset(inputs[place], place, ops.zeros_like(tensor))
                for place, tensor in tensors.items()
                if is_float(tensor)
            ]
        caller.children += 1
        caller.weights = [name for name in caller.weights if name not in own]
        caller.tensors += [self._known[id(output)][0] for output in outputs]
        return result

    def _node(self, call: _LayerCall, tensors: Values, whole: bool = False) -> _LayerNode | None:
        """Make a node for a `whole` layer, or for those tensors that a layer made by itself."""
        fresh = {id(tensor): tensor for tensor in tensors if whole or id(tensor) not in self._known}
        if not fresh:
            return None
        # Before the model's own call, only a cast of the batch can have happened.
        name = self._names.unique(call.path or "cast")
        outputs = []
        for slot, tensor in enumerate(fresh.values()):
            outputs.append(output_of(f"{name}:{slot}" if len(fresh) > 1 else name, tensor))
            self._known[id(tensor)] = outputs[-1].name, tensor
            self._replay_values.add(outputs[-1].name, tensor, size_of(tensor))
        inputs = list(dict.fromkeys([*call.tensors, *call.weights]))
        kind = type(call.layer).__name__ if call.layer is not None else "Cast"
        node = Node(name, kind, Role.FORWARD, inputs, outputs, stack=call.stack)
        self._made.append(made := _LayerNode(node, list(call.weights)))
        return made

    def _backward(self, batch: Any) -> list[Node]:
        offsets = [offset for each in self._offsets.values() for offset in each]
        trainable = [n for n in range(self._backend.groups[0]) if is_float(self._values[n])]
        if not trainable:
            return []

        def loss_of(leaves: Values) -> Any:
            values = list(self._values)
            for place, leaf in zip(trainable, leaves, strict=False):
                values[place] = leaf
            for offset, leaf in zip(offsets, leaves[len(trainable) :], strict=True):
                offset.zeros = leaf
            return self._loss(batch, values, self._add_offsets)

        leaves = [*(self._values[n] for n in trainable), *(offset.zeros for offset in offsets)]
        found = self._backend.gradients(loss_of, leaves)
        for offset, gradient in zip(offsets, found[len(trainable) :], strict=True):
            offset.gradient = gradient
        names = (self._variables[place] for place in trainable)
        return self._gradient_nodes(dict(zip(names, found, strict=False)))

    def _add_offsets(self, original: Callable[..., Any], layer: Any, args: Any, kwargs: Any) -> Any:
        self._serial += 1
        if offsets := self._offsets.get(self._serial):
            leaves = tree.flatten((args, kwargs))
            for offset in offsets:
                plain = leaves[offset.place]
                leaves[offset.place] = plain + offset.zeros
                _internals.copy_mask(plain, leaves[offset.place])
            args, kwargs = tree.pack_sequence_as((args, kwargs), leaves)
        return original(layer, *args, **kwargs)

    def _gradient_nodes(self, of_weights: dict[str, Any]) -> list[Node]:
        """`gradients/LAYER` is that of a layer's inputs, and `gradients/PATH` a weight's."""
        nodes: list[Node] = []
        arriving: dict[str, list[str]] = {}

        def add(name: str, kind: str, inputs: list[str], values: Values, stack: Any) -> list[str]:
            name = self._names.unique(GRADIENTS + name)
            names = [f"{name}:{n}" if len(values) > 1 else name for n in range(len(values))]
            for tensor, value in zip(names, values, strict=True):
                self._replay_values.add(tensor, value, size_of(value))
            outputs = [*map(output_of, names, values)]
            nodes.append(Node(name, f"{kind}Backward", Role.BACKWARD, inputs, outputs, stack=stack))
            return names

        for made in reversed(self._made):
            node = made.node
            above = [name for output in node.outputs for name in arriving.get(output.name, ())]
            if not made.offsets:  # What takes no offset hands on the gradients that reach it.
                for tensor in node.inputs:
                    arriving.setdefault(tensor, []).extend(above)
            reads = [*dict.fromkeys(above), *node.inputs]
            if offsets := [offset for offset in made.offsets if offset.gradient is not None]:
                names = add(node.name, node.type, reads, [p.gradient for p in offsets], node.stack)
                for offset, name in zip(offsets, names, strict=True):
                    arriving.setdefault(offset.tensor, []).append(name)
            for weight in made.weights:
                if (gradient := of_weights.pop(weight, None)) is not None:
                    add(weight, node.type, reads, [gradient], node.stack)
        for weight, gradient in of_weights.items():
            if gradient is not None:
                add(weight, "Weight", [weight], [gradient], self._stack)
        return nodes
