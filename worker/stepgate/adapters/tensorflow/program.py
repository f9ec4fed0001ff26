"""A step as the calls that it makes: a graph's ops, or what an eager step was seen to do."""

import re
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from stepgate.adapters.tensorflow import _internals
from stepgate.agent.signals import signals
from stepgate.agent.usercode import MAX_FRAMES, is_user_file
from stepgate_common.frame import Location

MAX_OPS = 500_000
READS_BATCH = ("IteratorGetNext", "MultiDeviceIteratorGetNext")
_OF_VARIABLES = re.compile(
    r"Resource|(Read|Assign\w*)VariableOp|VarIsInit|VariableShape|RngReadAndSkip"
)
_READS = ("ReadVariableOp", "ResourceGather", "VarIsInit", "VariableShape")
_GRADIENT_OF = re.compile(r"gradients(?:_\d+)?/(.+?)_grad(?:_\d+)?/")
_gradients: WeakKeyDictionary[Any, list[tuple[int, int, Any]]] = WeakKeyDictionary()
"""For each graph: the spans of its ops that a tape made, each with its forward op."""


@dataclass(eq=False, slots=True)
class TfCall:
    """An op, or a call of a graph. Its tensors go by keys."""

    kind: str
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    attrs: Sequence[Any] = ()
    """Names and values, in turn."""
    name: str = ""
    stack: tuple[Location, ...] = ()
    backward: bool = False
    graphs: Sequence[Any] = ()
    """What it calls: one graph, a branch for each value of its first input, or a loop's two."""
    results: Sequence[Any] | None = None
    """What it gave in the step itself, if that was kept."""


@dataclass
class TfProgram:
    calls: Iterable[TfCall] = ()
    given: dict[Hashable, Any] = field(default_factory=dict)
    """The tensors that no call makes."""
    results: Sequence[Hashable] = ()


def touches_variable(kind: str) -> bool:
    return _OF_VARIABLES.match(kind) is not None


def writes_variable(kind: str) -> bool:
    return touches_variable(kind) and not kind.startswith(_READS)


def note_gradient(differentiate: Callable[[], Any], kind: str, inputs: Any, outputs: Any) -> Any:
    """While a function is traced, note which op the next few are the gradient of.

    A tape keeps only those of an op's tensors that its gradient needs.
    """
    graph = tf.compat.v1.get_default_graph()
    first, gradients = _internals.op_count(graph), differentiate()
    try:
        made = [each.op for each in outputs or () if tf.is_symbolic_tensor(each)]
        read = [each for each in inputs or () if tf.is_symbolic_tensor(each)]
        fitting = (op for each in read[:1] for op in each.consumers() if op.type == kind)
        made += [op for op in fitting if all(any(t is u for u in op.inputs) for t in read)]
        noted = first, _internals.op_count(graph), next(iter(made), None)
        _gradients.setdefault(graph, []).append(noted)
    except Exception as error:  # Those ops then keep the line of the call of `gradient`.
        signals.let_through(error)
    return gradients


def differentiated(graph: Any) -> list[Any]:
    return [op for _, _, op in _gradients.get(graph, ()) if op is not None]


def _stack_of(op: Any) -> tuple[Location, ...]:
    frames = [Location(each.filename, each.lineno, each.name) for each in op.traceback or ()]
    return tuple(at for at in reversed(frames) if is_user_file(at.file))[:MAX_FRAMES]


def calls_of(graph: Any) -> Iterator[TfCall]:
    """A tensor's key is its name. A gradient has the lines of its forward op, if known."""
    spans, given = _gradients.get(graph, []), {each.op.name for each in graph.inputs}
    ends = [last for _, last, _ in spans]
    numbers = {op: number for number, op in enumerate(graph.get_operations(), 1)}
    for op in _in_order(numbers):
        if op.name in given:
            continue
        place = bisect_left(ends, number := numbers[op])
        span = spans[place] if place < len(spans) and spans[place][0] < number else None
        yield TfCall(
            op.type,
            [each.name for each in op.inputs],
            [each.name for each in op.outputs],
            [part for key in op.node_def.attr if key[0] != "_" for part in (key, _attr(op, key))],
            op.name,
            _stack_of((span and span[2]) or _forward_by_name(op) or op),
            span is not None or op.name.startswith(("gradient_tape/", "gradients")),
            graphs_called(op),
        )


def _in_order(ops: Iterable[Any]) -> Iterator[Any]:
    """The gradient of a loop gives it inputs that were made after it."""
    done: set[Any] = set()
    pending = list(ops)[::-1]
    while pending:
        needed = (*(each.op for each in pending[-1].inputs), *pending[-1].control_inputs)
        if missing := [op for op in needed if op not in done]:
            pending += missing
        elif (op := pending.pop()) not in done:
            done.add(op)
            yield op


def _forward_by_name(op: Any) -> Any:
    """The gradient of an inner function is a graph of its own, which reads the forward one."""
    if (found := _GRADIENT_OF.match(op.name)) is None:
        return None
    forward = [each.graph for each in op.graph.external_captures if tf.is_symbolic_tensor(each)]
    for graph in dict.fromkeys([op.graph, *forward]):
        with suppress(KeyError, ValueError):
            return graph.get_operation_by_name(found[1])
    return None


def graphs_called(op: Any) -> list[Any]:
    keys = ("f", "else_branch", "then_branch", "branches", "cond", "body")
    is_flow = op.type.endswith(("PartitionedCall", "If", "Case", "While"))
    named = [op.get_attr(key) for key in keys if is_flow and key in op.node_def.attr]
    return [_internals.graph_named(op, each.name) for each in tf.nest.flatten(named)]


def _attr(op: Any, key: str) -> Any:
    def plain(value: Any) -> Any:
        kind = type(value).__name__
        if kind == "TensorShapeProto":
            return tf.TensorShape(value)
        return value.name if kind == "NameAttrList" else value

    value = op.get_attr(key)
    return list(map(plain, value)) if isinstance(value, list) else plain(value)
