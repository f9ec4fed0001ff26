"""`cond`, `case` and `while_loop`."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stepgate.graph.base import dtypes, nest
from stepgate.graph.base.shapes import TensorShape
from stepgate.graph.framework.building import NO_GRADIENT, add_op
from stepgate.graph.framework.constants import constant, convert_to_tensor
from stepgate.graph.framework.default_graph import (
    control_dependencies,
    get_default_graph,
    name_scope,
)
from stepgate.graph.framework.flow import loop_of, needed_ops
from stepgate.graph.framework.graph import Branch, Flow, Operation, Tensor, WhileLoop
from stepgate.graph.ops.basic import Assert, group, identity, stop_gradient
from stepgate.graph.registry import Spec, defop


class CompositeValue(ABC):
    """An object that passes through branches and loops as its one tensor, `flow`."""

    flow: Tensor

    @abstractmethod
    def with_flow(self, flow: Tensor) -> Any:
        """Return a copy that holds another tensor."""


def _carried(structure: Any) -> list[Any]:
    return [
        leaf.flow if isinstance(leaf, CompositeValue) else leaf for leaf in nest.flatten(structure)
    ]


def _rebuilt(structure: Any, tensors: Sequence[Any], like: Any = None) -> Any:
    """The reverse of `_carried`. Composite values are copies of those in `like`, if given."""
    pairs = zip(nest.flatten(structure if like is None else like), tensors, strict=False)
    leaves = [old.with_flow(new) if isinstance(old, CompositeValue) else new for old, new in pairs]
    return nest.pack_as(structure, leaves)


def _infer_merge(a: Tensor, b: Tensor) -> Spec:
    if a.dtype is not b.dtype:
        raise ValueError(
            f"Outputs of true_fn and false_fn must have the same type: {a.dtype.name}, "
            f"{b.dtype.name}"
        )
    return a.dtype, a.shape.most_specific_compatible_shape(b.shape)


def _infer_test(pred: Tensor, **attrs: Any) -> Spec:
    if pred.dtype is not dtypes.bool_:
        raise TypeError(f"A condition must be a bool, but {pred.name} is {pred.dtype.name}.")
    pred.shape.with_rank(0)
    return dtypes.bool_, ()


def _run_by_executor(*values: Any, **attrs: Any) -> None:
    raise AssertionError("the executor fills in this op's outputs")


PIVOT = defop(
    "Switch",
    kernel=lambda pred, *, when: np.bool_(bool(pred) == when),
    infer=_infer_test,
    grad=NO_GRADIENT,
    foldable=False,
)
# An op of the branch that was not taken leaves None.
MERGE = defop(
    "Merge",
    kernel=lambda a, b: b if a is None else a,
    infer=_infer_merge,
    grad=lambda op, grad: [grad, grad],
    foldable=False,
    merges=True,
)
ARGUMENT = defop(
    "LoopVariable",
    kernel=_run_by_executor,
    infer=lambda *, dtype, shape: (dtype, shape),
    grad=NO_GRADIENT,
    foldable=False,
)
RECALL = defop(
    "LoopRecall",
    kernel=lambda turn, *, index, dtype, shape: turn[index],
    infer=lambda turn, *, index, dtype, shape: (dtype, shape),
    foldable=False,
)
# Inputs: the loop variables, the captures, and for a backward pass the forward pass's history.
# Outputs: the loop variables and the history.
WHILE = defop(
    "While",
    kernel=_run_by_executor,
    infer=lambda *inputs, loop: [
        *((argument.dtype, argument.shape) for argument in loop.arguments),
        (dtypes.variant, ()),
    ],
    foldable=False,
)
_COUNT_TRUE = defop(
    "AtMostOne",
    kernel=lambda *tests: np.bool_(sum(map(bool, tests)) <= 1),
    infer=lambda *tests: (dtypes.bool_, ()),
)


def branches(parent: Flow | None, if_true: Tensor, if_false: Tensor) -> tuple[Branch, Branch]:
    """Return the two sides of a `cond`, given their pivots."""
    first, second = Branch(parent, if_true), Branch(parent, if_false)
    first.other, second.other = second, first
    return first, second


def _branch_output(value: Any) -> Tensor | None:
    if value is None:
        return None
    if isinstance(value, Operation):
        with control_dependencies([value]):
            return constant(True, name="control_dependency")
    tensor = convert_to_tensor(value)
    return tensor if tensor.op.flow is tensor.graph.building.flow else identity(tensor)


def cond(
    pred: Any,
    true_fn: Callable[[], Any] | None = None,
    false_fn: Callable[[], Any] | None = None,
    strict: bool = False,
    name: str | None = None,
    fn1: Callable[[], Any] | None = None,
    fn2: Callable[[], Any] | None = None,
) -> Any:
    """Return what `true_fn` builds if `pred` holds, else what `false_fn` builds. Only one runs."""
    functions = (true_fn or fn1, false_fn or fn2)
    if not all(map(callable, functions)):
        raise TypeError("cond() needs `true_fn` and `false_fn`, each a function of no arguments.")
    if isinstance(pred, bool):
        raise TypeError("`pred` must not be a Python bool; use `if`, or tf.constant.")
    with name_scope(name, "cond", [pred]):
        building = get_default_graph().building
        pred = convert_to_tensor(pred, name="pred_id")
        pivots = PIVOT(pred, name="switch_t", when=True), PIVOT(pred, name="switch_f", when=False)
        sides = []
        for branch, function in zip(branches(building.flow, *pivots), functions, strict=True):
            assert function is not None
            with building.using(flow=branch):
                result = function()
                if result is None:
                    raise ValueError("true_fn and false_fn must each have a return value.")
                sides.append((result, [_branch_output(item) for item in _carried(result)]))
        (structure, if_true), (_, if_false) = sides
        if [item is None for item in if_true] != [item is None for item in if_false]:
            raise ValueError("true_fn and false_fn must return the same number of values.")
        pairs = zip(if_true, if_false, strict=True)
        merged = _rebuilt(structure, [None if a is None else MERGE(a, b) for a, b in pairs])
    single = not strict and isinstance(merged, list | tuple) and len(merged) == 1
    return merged[0] if single else merged


def case(
    pred_fn_pairs: Any,
    default: Callable[[], Any] | None = None,
    exclusive: bool = False,
    strict: bool = False,
    name: str = "case",
) -> Any:
    """Return what the function of the first true predicate builds."""
    pairs = list(pred_fn_pairs.items() if isinstance(pred_fn_pairs, dict) else pred_fn_pairs)
    tests = [test for test, _ in pairs]
    last_test, last_function = pairs[-1]

    def last_or_fail() -> Any:
        with control_dependencies([Assert(last_test, ["None of the conditions is true."])]):
            return nest.map_structure(identity, last_function())

    with name_scope(name, values=tests):
        choose: Callable[[], Any] = default or last_or_fail
        for test, function in reversed(pairs):
            choose = functools.partial(cond, test, function, choose, strict)
        if not exclusive:
            return choose()
        with control_dependencies([Assert(_COUNT_TRUE(*tests), ["Several conditions are true."])]):
            return choose()


def close_loop(
    loop: WhileLoop, initial: Sequence[Tensor], history: Tensor | None = None
) -> Operation:
    """Build the op that runs a finished loop body."""
    ends = loop.results if loop.condition is None else [*loop.results, loop.condition]
    body = needed_ops((tensor.op for tensor in ends), loop)
    # A read captures its variable, so that a gradient can find its way to it.
    reads = [t for op in body for t in (op.inputs if op.op_def.sparse_grad else op.data_inputs)]
    loop.captures = [t for t in dict.fromkeys(reads + ends) if loop_of(t.op.flow) is not loop]
    waits = [op for inner in body for op in inner.control_inputs if loop_of(op.flow) is not loop]
    graph = get_default_graph()
    inputs = [*initial, *loop.captures, *([] if history is None else [history])]
    with control_dependencies(waits):
        loop.op = add_op(graph, WHILE, inputs, {"loop": loop}, graph.unique_name("Loop"))
    loop.op.is_update = any(op.is_update for op in body)
    loop.op.from_gradient |= any(op.from_gradient for op in body)
    return loop.op


def _next_value(argument: Tensor, value: Any) -> Tensor:
    if isinstance(value, Operation):
        with control_dependencies([group(value)]):
            value = identity(argument)
    result = convert_to_tensor(value, preferred_dtype=argument.dtype)
    if result.dtype is not argument.dtype:
        raise TypeError(
            f"Loop variable '{argument.name}' enters the loop as {argument.dtype.name}, "
            f"but is {result.dtype.name} after one iteration."
        )
    if argument.shape.most_specific_compatible_shape(result.shape) != argument.shape:
        raise ValueError(
            f"Input tensor '{argument.name}' enters the loop with shape {argument.shape}, but has "
            f"shape {result.shape} after one iteration. To let the shape vary, give "
            "tf.while_loop a less specific one in `shape_invariants`."
        )
    return identity(result, "NextIteration")


def _as_arguments(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def while_loop(
    cond: Callable[..., Any],
    body: Callable[..., Any],
    loop_vars: Any,
    shape_invariants: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    name: str | None = None,
    maximum_iterations: Any = None,
    return_same_structure: bool = False,
) -> Any:
    """Repeat `body` while `cond` holds, and return the loop variables."""
    if not callable(cond) or not callable(body):
        raise TypeError("`cond` and `body` must be callable.")
    leaves = _carried(loop_vars)
    if not leaves:
        raise ValueError("`loop_vars` must be provided.")
    with name_scope(name, "while", leaves):
        initial = [convert_to_tensor(leaf) for leaf in leaves]
        shapes = [tensor.shape for tensor in initial]
        if shape_invariants is not None:
            shapes = [TensorShape(shape) for shape in nest.flatten(shape_invariants)]
            if len(shapes) != len(initial):
                raise ValueError("`shape_invariants` needs one tf.TensorShape per loop variable.")
        if maximum_iterations is not None:
            initial.append(convert_to_tensor(maximum_iterations, name="maximum_iterations"))
            shapes.append(TensorShape(()))
        building = get_default_graph().building
        loop = WhileLoop(building.flow)
        with building.using(flow=loop):
            for tensor, shape in zip(initial, shapes, strict=True):
                shape.assert_is_compatible_with(tensor.shape)
                loop.arguments.append(ARGUMENT(name="Identity", dtype=tensor.dtype, shape=shape))
            arguments = _as_arguments(_rebuilt(loop_vars, loop.arguments))
            test = convert_to_tensor(cond(*arguments))
            returned = body(*arguments)
            values = _carried(returned)
            if len(values) != len(leaves):
                raise ValueError(
                    f"The loop's body returns {len(values)} values for {len(leaves)} variables."
                )
            if maximum_iterations is not None:
                turns_left = loop.arguments[-1]
                test, values = test & (turns_left > 0), [*values, turns_left - 1]
            loop.condition = PIVOT(test, name="LoopCond", when=True)
            loop.results = list(map(_next_value, loop.arguments, values))
        leave = identity if back_prop else stop_gradient
        outputs = close_loop(loop, initial).outputs[: len(leaves)]
        result = _rebuilt(loop_vars, [leave(tensor, "Exit") for tensor in outputs], returned)
    single = not return_same_structure and isinstance(result, list | tuple) and len(result) == 1
    return result[0] if single else result
