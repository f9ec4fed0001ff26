"""Run a program one primitive at a time.

A loop's turns run compiled, and one of them is then opened up: the first that went wrong, or else
the last. So each op has at most one value.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from stepgate.adapters.jax import _internals
from stepgate.adapters.jax._internals import LoopParts
from stepgate.adapters.jax.arrays import is_float, is_local
from stepgate.adapters.jax.processes import nan_and_inf
from stepgate.adapters.jax.program import (
    FlatJaxpr,
    JaxprCond,
    JaxprItem,
    JaxprLoop,
    JaxprOp,
    JaxprValue,
)

MAX_TURNS = 200_000
_FINITE, _INF, _NAN = range(3)
Values = Sequence[Any]


class _Turn(NamedTuple):
    number: int
    inputs: Values
    outputs: Values


def _severity(values: Values) -> int:
    severity = _FINITE
    for value in filter(is_float, values):
        nan, inf = nan_and_inf(value)
        severity = max(severity, _NAN if nan else _INF if inf else _FINITE)
    return severity


class JaxprReplay:
    """Runs a program once, and hands each tensor to `keep` as it is made."""

    def __init__(self, program: FlatJaxpr, keep: Callable[[JaxprValue, Any], None]) -> None:
        self.ran: set[JaxprOp] = set()
        self.turns: dict[JaxprOp, int] = {}
        """For each op in a loop, which turn of the innermost one is shown."""
        self.extra_inputs: dict[JaxprOp, list[JaxprValue]] = {}
        """For a loop's result that went bad only in a later turn, all that the shown turn gave."""
        self._program, self._keep = program, keep
        self._values: dict[JaxprValue, Any] = {}
        self._turn: int | None = None
        self._last_reader: dict[JaxprValue, JaxprOp | None] = {
            tensor: op for op in program.ops for tensor in op.inputs
        }
        self._last_reader.update(dict.fromkeys(program.results))

    def run(self, arguments: Values) -> list[Any]:
        for tensor, value in zip(self._program.arguments, arguments, strict=True):
            self._values[tensor] = _as_traced(tensor, value)
        with jax.debug_nans(False), jax.debug_infs(False):
            self._block(self._program.items)
        return self._read(self._program.results)

    def _read(self, tensors: Sequence[JaxprValue]) -> list[Any]:
        return [self._values[t] if t.literal is None else _as_traced(t, t.literal) for t in tensors]

    def _done(self, op: JaxprOp, values: Values) -> None:
        self.ran.add(op)
        if self._turn is not None:
            self.turns[op] = self._turn
        for tensor, value in zip(op.outputs, values, strict=True):
            self._keep(tensor, value)
            if tensor in self._last_reader:
                self._values[tensor] = value
        for tensor in op.inputs:
            if self._last_reader[tensor] is op:
                self._values.pop(tensor, None)

    def _block(self, items: Sequence[JaxprItem]) -> None:
        for item in items:
            if isinstance(item, JaxprCond):
                body, results = item.blocks[int(self._read([item.index])[0])]
                self._block(body)
                for op, value in zip(item.exits, self._read(results), strict=True):
                    self._done(op, [value])
            elif isinstance(item, JaxprLoop):
                self._loop(item)
            elif item.eqn is None:
                self._done(item, [item.constant])
            else:
                self._done(item, _internals.evaluate(item.eqn, self._read(item.inputs)))

    def _loop(self, loop: JaxprLoop) -> None:
        operands, parts = self._read(loop.operands), loop.parts
        first, carries = parts.test_constants + parts.body_constants, parts.carries
        finals = operands[first : first + carries]
        rows: list[Values] = []
        chooser = _TurnChooser(carries)
        for turn in (_scan_turns if parts.test is None else _while_turns)(parts, operands):
            if len(rows) >= MAX_TURNS:
                raise OverflowError(f"a loop has over {MAX_TURNS:,} turns")
            chooser.see(turn)
            finals = list(turn.outputs[:carries])
            rows.append(turn.outputs[carries:])
        if parts.reverse:
            rows.reverse()
        for place, op in enumerate(loop.exits[carries:]):
            aval = op.outputs[0].aval
            column = [row[place] for row in rows]
            finals.append(_stack(column) if rows else jnp.zeros(aval.shape, aval.dtype))
        if (shown := chooser.chosen) is not None:
            outer, self._turn = self._turn, shown.number
            for op, value in zip(loop.entries, shown.inputs, strict=True):
                self._done(op, [value])
            self._block(loop.body)
            self._turn = outer
        for place, (op, value) in enumerate(zip(loop.exits, finals, strict=True)):
            if shown and _severity([value]) > _severity([shown.outputs[place]]):
                self.extra_inputs[op] = loop.results
            self._done(op, [value])


class _TurnChooser:
    """Picks the turn that made a loop's first NaN, or the earlier Inf that it came from."""

    def __init__(self, carries: int) -> None:
        self.chosen: _Turn | None = None
        self._carries = carries
        self._severity = _FINITE
        self._overflow: _Turn | None = None

    def see(self, turn: _Turn) -> None:
        if self._severity == _NAN:
            return
        severity = _severity(turn.outputs)
        if severity == _NAN:
            self.chosen = self._overflow or turn
        elif self._severity == _FINITE:
            self.chosen = turn
        # An Inf that is there from the first turn on is most likely a mask.
        if self._severity == _FINITE and turn.number and _severity(turn.outputs[: self._carries]):
            self._overflow = turn
        self._severity = max(self._severity, severity)


def _as_traced(tensor: JaxprValue, value: Any) -> Any:
    """Give a number or a numpy array the dtype that it had when the step was traced."""
    return value if isinstance(value, jax.Array) else np.asarray(value, tensor.aval.dtype)


def _stack(column: Values) -> Any:
    if all(is_float(value) and is_local(value) for value in column[:1]):
        return np.stack(column)  # Compiling a stack of thousands of arrays takes minutes.
    return jnp.stack(column)


def _callable(closed: Any) -> Callable[..., Values]:
    """Return a function that runs a jaxpr, without whatever it prints."""
    if not closed.effects:
        return jax.jit(_internals.as_function(closed))  # type: ignore[no-any-return]
    program = FlatJaxpr(closed)
    return lambda *arguments: JaxprReplay(program, lambda tensor, value: None).run(arguments)


def _scan_turns(parts: LoopParts, operands: Values) -> Iterator[_Turn]:
    fixed, carries, body = parts.body_constants, parts.carries, _callable(parts.body)
    carry, order = operands[fixed : fixed + carries], range(parts.length)
    for number, index in enumerate(reversed(order) if parts.reverse else order):
        inputs = [*operands[:fixed], *carry, *(xs[index] for xs in operands[fixed + carries :])]
        outputs = body(*inputs)
        yield _Turn(number, inputs, outputs)
        carry = outputs[:carries]


def _while_turns(parts: LoopParts, operands: Values) -> Iterator[_Turn]:
    tested, first = parts.test_constants, parts.test_constants + parts.body_constants
    goes_on, body = _callable(parts.test), _callable(parts.body)
    carry, number = operands[first:], 0
    # Under vmap the test has one answer for each lane, and a lane that is done keeps its values.
    while (lanes := np.asarray(goes_on(*operands[:tested], *carry)[0])).any():
        inputs = [*operands[tested:first], *carry]
        outputs = body(*inputs)
        if not lanes.all():
            outputs = [
                jnp.where(lanes.reshape(lanes.shape + (1,) * (new.ndim - lanes.ndim)), new, old)
                for new, old in zip(outputs, carry, strict=True)
            ]
        yield _Turn(number, inputs, outputs)
        carry, number = outputs, number + 1
