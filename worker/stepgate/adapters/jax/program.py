"""A jaxpr made flat: calls are inlined, and the ops inside branches and loops are listed too."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from stepgate.adapters.jax import _internals

MAX_OPS = 500_000


class AutodiffPass(IntEnum):
    """Where an op stands in differentiation."""

    OUTSIDE = 0
    FORWARD = 1
    BACKWARD = 2


_PASSES = {"jvp": AutodiffPass.FORWARD, "transpose": AutodiffPass.BACKWARD}


@dataclass(eq=False, slots=True)
class JaxprValue:
    """A value in the program. With no `op`, it is an argument or a literal."""

    aval: Any
    op: "JaxprOp | None" = None
    literal: Any = None


@dataclass(frozen=True, slots=True)
class EnclosingCalls:
    """The calls that an op is inside."""

    scopes: tuple[str, ...] = ()
    tracebacks: tuple[Any, ...] = ()
    within: AutodiffPass = AutodiffPass.OUTSIDE

    def at(self, eqn: Any) -> "EnclosingCalls":
        scopes, within = list(self.scopes), self.within
        for name, is_scope in _internals.name_stack(eqn):
            if is_scope:
                scopes.append(name)
            else:
                within = max(within, _PASSES.get(name, within))
        tracebacks = _internals.traceback_of(eqn), *self.tracebacks
        return EnclosingCalls(tuple(scopes), tracebacks, within)

    def inside(self, scope: str) -> "EnclosingCalls":
        return EnclosingCalls((*self.scopes, scope), self.tracebacks, self.within)


@dataclass(eq=False, slots=True)
class JaxprOp:
    """A primitive; or with no `eqn`, a constant or a value on its way into or out of a block."""

    kind: str
    inputs: list[JaxprValue]
    context: EnclosingCalls
    eqn: Any = None
    outputs: list[JaxprValue] = field(default_factory=list)
    constant: Any = None
    carried: JaxprValue | None = None
    """For a loop's variable, its value at the end of the turn before."""


@dataclass(slots=True)
class JaxprCond:
    index: JaxprValue
    blocks: list[tuple[list["JaxprItem"], list[JaxprValue]]]
    exits: list[JaxprOp]


@dataclass(slots=True)
class JaxprLoop:
    parts: _internals.LoopParts
    operands: list[JaxprValue]
    entries: list[JaxprOp]
    body: list["JaxprItem"]
    results: list[JaxprValue]
    exits: list[JaxprOp]


JaxprItem = JaxprOp | JaxprCond | JaxprLoop


class FlatJaxpr:
    """`items` is what to run, and `ops` lists all that is in them, in order."""

    def __init__(self, closed: Any) -> None:
        self.closed = closed
        self.ops: list[JaxprOp] = []
        self.effect = ""
        """A primitive whose side effect a replay could neither repeat nor leave out."""
        self.arguments = [JaxprValue(var.aval) for var in _internals.opened(closed)[0].invars]
        self.items: list[JaxprItem] = []
        self.results = self._inline(closed, self.arguments, EnclosingCalls(), self.items)

    def _add(self, op: JaxprOp, avals: Sequence[Any]) -> JaxprOp:
        if len(self.ops) >= MAX_OPS:
            raise OverflowError(f"it has over {MAX_OPS:,} primitives")
        op.outputs = [JaxprValue(aval, op) for aval in avals]
        self.ops.append(op)
        return op

    def _inline(
        self,
        closed: Any,
        arguments: Sequence[JaxprValue],
        outer: EnclosingCalls,
        items: list[JaxprItem],
    ) -> list[JaxprValue]:
        jaxpr, constants = _internals.opened(closed)
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, constants, strict=True):
            items.append(op := self._add(JaxprOp("const", [], outer, constant=value), [var.aval]))
            known[var] = op.outputs[0]

        def find(atom: Any) -> JaxprValue:
            literal = _internals.is_literal(atom)
            return JaxprValue(atom.aval, literal=atom.val) if literal else known[atom]

        for eqn in jaxpr.eqns:
            outputs = self._equation(eqn, [*map(find, eqn.invars)], outer.at(eqn), items)
            known.update(zip(eqn.outvars, outputs, strict=True))
        return [*map(find, jaxpr.outvars)]

    def _equation(
        self, eqn: Any, inputs: list[JaxprValue], context: EnclosingCalls, items: list[JaxprItem]
    ) -> list[JaxprValue]:
        kind = eqn.primitive.name
        if kind in _internals.PRINTS:
            return []
        if call := _internals.called(eqn):
            body, name = call[0], call[1].strip("_<>")
            return self._inline(body, inputs, context.inside(name) if name else context, items)
        if branches := _internals.branches(eqn):
            return self._branches(eqn, branches, inputs, context, items)
        if parts := _internals.loop_parts(eqn):
            return self._loop(eqn, parts, inputs, context, items)
        if eqn.effects:
            self.effect = kind
        op = self._add(JaxprOp(kind, inputs, context, eqn), [var.aval for var in eqn.outvars])
        items.append(op)
        return op.outputs

    def _branches(
        self,
        eqn: Any,
        branches: Sequence[Any],
        inputs: list[JaxprValue],
        context: EnclosingCalls,
        items: list[JaxprItem],
    ) -> list[JaxprValue]:
        blocks = []
        for number, branch in enumerate(branches):
            body: list[JaxprItem] = []
            results = self._inline(branch, inputs[1:], context.inside(f"branch_{number}"), body)
            blocks.append((body, results))
        exits = []
        for place, var in enumerate(eqn.outvars):
            choices = [results[place] for _, results in blocks]
            exits.append(self._add(JaxprOp("cond", [*choices, inputs[0]], context), [var.aval]))
        if exits:
            items.append(JaxprCond(inputs[0], blocks, exits))
        return [op.outputs[0] for op in exits]

    def _loop(
        self,
        eqn: Any,
        parts: _internals.LoopParts,
        inputs: list[JaxprValue],
        context: EnclosingCalls,
        items: list[JaxprItem],
    ) -> list[JaxprValue]:
        if not eqn.outvars:
            return []
        kind, tested, fixed = eqn.primitive.name, parts.test_constants, parts.body_constants
        variables = _internals.opened(parts.body)[0].invars
        inner = context.inside(kind)
        entries = [
            self._add(JaxprOp("loop_input", [operand], inner), [var.aval])
            for operand, var in zip(inputs[tested:], variables, strict=True)
        ]
        body: list[JaxprItem] = []
        results = self._inline(parts.body, [op.outputs[0] for op in entries], inner, body)
        exits = []
        for place, var in enumerate(eqn.outvars):
            reads = [results[place], *inputs[:tested]]
            if place < parts.carries:
                entries[fixed + place].carried = results[place]
                reads += entries[fixed + place].inputs
            exits.append(self._add(JaxprOp(kind, reads, context), [var.aval]))
        items.append(JaxprLoop(parts, inputs, entries, body, results, exits))
        return [op.outputs[0] for op in exits]

    def downstream(self, of: AutodiffPass) -> set[JaxprOp]:
        """Return the ops of one pass, and all that depend on them."""
        found: set[JaxprOp] = set()
        for op in self.ops:
            if op.context.within is of or any(tensor.op in found for tensor in op.inputs):
                found.add(op)
        return found


def upstream(tensors: Sequence[JaxprValue]) -> Iterator[JaxprOp]:
    """Yield the ops that these depend on, short of the backward pass."""
    seen: set[JaxprOp] = set()
    pending = [tensor.op for tensor in tensors]
    while pending:
        op = pending.pop()
        if op is not None and op not in seen and op.context.within is not AutodiffPass.BACKWARD:
            seen.add(op)
            yield op
            pending += [tensor.op for tensor in (*op.inputs, op.carried) if tensor]
