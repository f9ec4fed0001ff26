"""A program's ops as the debugger's nodes: their names, phases and source lines."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any

import numpy as np

from stepgate.adapters.jax import _internals
from stepgate.adapters.jax.arrays import is_float, output_of
from stepgate.adapters.jax.layout import Layout
from stepgate.adapters.jax.program import AutodiffPass, FlatJaxpr, JaxprOp, JaxprValue, upstream
from stepgate.adapters.unique_names import UniqueNames
from stepgate.agent.usercode import MAX_FRAMES, is_user_file
from stepgate_common.frame import Location, Node, Role

MAX_ATTRIBUTE_TEXT = 120
_EXPLICIT = ("expand_dims", "rewriting_take", "reshape", "batcher", "broadcast_to")
_PREFIXES = {Role.BACKWARD: ["gradients"], Role.UPDATE: ["update"]}


class JaxprNodes:
    """The nodes of a program whose arguments and results have been named."""

    def __init__(self, program: FlatJaxpr, arguments: Sequence[str], layout: Layout) -> None:
        self.names: dict[JaxprValue, str] = dict(zip(program.arguments, arguments, strict=True))
        self.nodes: dict[JaxprOp, Node] = {}
        unique, roles = UniqueNames([*arguments, *layout.names]), _roles(program, layout)
        frames_of = lru_cache(maxsize=None)(_user_frames)
        for op in program.ops:
            stack = tuple(at for each in op.context.tracebacks for at in frames_of(each))
            name = unique.unique("/".join([*_scopes(op, roles[op], stack), op.kind]))
            for slot, tensor in enumerate(op.outputs):
                self.names[tensor] = f"{name}:{slot}" if len(op.outputs) > 1 else name
            literals = [tensor.literal for tensor in op.inputs if tensor.literal is not None]
            attributes = dict(op.eqn.params) if op.eqn else {}
            attributes["literals"] = ", ".join(str(np.asarray(each)) for each in literals) or None
            self.nodes[op] = Node(
                name,
                op.kind,
                roles[op],
                self.names_of(op.inputs),
                [output_of(self.names[t], t.aval) for t in op.outputs if hasattr(t.aval, "dtype")],
                stack=tuple(dict.fromkeys(stack))[:MAX_FRAMES],
                attributes={
                    key: str(value)[:MAX_ATTRIBUTE_TEXT]
                    for key, value in attributes.items()
                    if value is not None
                },
                fills=any(is_float(each) and np.isinf(each).any() for each in literals),
            )

    def names_of(self, tensors: Iterable[JaxprValue]) -> list[str]:
        """Name those that are not literals."""
        return [self.names[tensor] for tensor in tensors if tensor in self.names]


def pads_implicitly(op: JaxprOp) -> bool:
    """Whether an op adds leading axes because an operator's arguments differ in rank."""
    if op.kind != "broadcast_in_dim" or not op.context.tracebacks:
        return False
    frames = _internals.frames_in(op.context.tracebacks[0])
    own = takewhile(lambda frame: not is_user_file(frame[0]), frames)
    return bool(frames) and not any(word in name for _, _, name in own for word in _EXPLICIT)


def _user_frames(traceback: Any) -> list[Location]:
    return [
        Location(file, line, function.rpartition(".")[2])
        for file, line, function in _internals.frames_in(traceback)
        if is_user_file(file)
    ]


def _scopes(op: JaxprOp, role: Role, stack: Sequence[Location]) -> list[str]:
    """An op is filed under the script's function that made it, and then any scopes and calls."""
    function = next((at.function for at in stack if not at.function.startswith(("<", "__"))), "")
    scopes = [scope for scope in op.context.scopes if scope != function]
    own = [function] if function and role is not Role.UPDATE else []
    return [*_PREFIXES.get(role, ()), *own, *scopes]


def _roles(program: FlatJaxpr, layout: Layout) -> dict[JaxprOp, Role]:
    state = set(layout.state.values())
    shown = [tensor for place, tensor in enumerate(program.results) if place not in state]
    differentiated = [t for op in program.ops if op.context.within for t in op.inputs]
    leads_in = set(upstream([*shown, *differentiated]))
    needed = set(upstream(program.results))
    late = program.downstream(AutodiffPass.BACKWARD)
    roles = {}
    for op in program.ops:
        if op.kind == "const":
            roles[op] = Role.CONSTANT
        elif op.context.within is AutodiffPass.OUTSIDE:
            updates = layout.training and (op in late or (op in needed and op not in leads_in))
            roles[op] = Role.UPDATE if updates else Role.FORWARD
        else:
            # JAX computes part of each derivative, such as sqrt's 0.5 / y, in the forward pass.
            derivative = layout.loss is not None and op not in needed
            backward = op.context.within is AutodiffPass.BACKWARD or derivative
            roles[op] = Role.BACKWARD if backward else Role.FORWARD
    return roles
