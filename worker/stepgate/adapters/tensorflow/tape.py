"""Record an eager step as it runs. Only what a replay could not compute again is kept."""

import sys
from collections.abc import Callable, Hashable, Sequence
from itertools import takewhile
from typing import Any

import tensorflow as tf

from stepgate.adapters.tensorflow import _internals
from stepgate.adapters.tensorflow.program import (
    MAX_OPS,
    TfCall,
    TfProgram,
    touches_variable,
    writes_variable,
)
from stepgate.adapters.tensorflow.variables import TfVariable, is_inexact, variable_of
from stepgate.agent.containment import Containment
from stepgate.agent.usercode import user_stack


class EagerTape:
    """A variable's old value is read as the step first touches it, unless `before` has it."""

    def __init__(
        self,
        known: dict[int, TfVariable],
        before: dict[TfVariable, Any] | None,
        containment: Containment,
    ) -> None:
        self.calls: list[TfCall] = []
        self.program = TfProgram(self.calls)
        self.variables: dict[int, TfVariable] = {}
        self.written: dict[TfVariable, None] = {}
        self.before = before
        self.is_whole = True
        self.muted = False
        self._known, self._containment = known, containment
        self._makers: dict[Hashable, TfCall] = {}
        self._readers: dict[tuple[str, Hashable], TfCall] = {}
        self._forward: list[TfCall | None] = []
        self._differentiated: set[int] = set()
        self._exact: set[Hashable] = set()
        """The integers and booleans, through which no gradient flows."""

    def after_op(
        self, kind: Any, inputs: Any, attrs: Any, outputs: Any, *name: Any, **more: Any
    ) -> None:
        if self.muted or not _internals.is_eager():
            return
        self.muted = True
        try:
            with self._containment:
                kind, outputs = tf.compat.as_str(kind), tf.nest.flatten(outputs or [])
                if writes_variable(kind):
                    self._after_write(inputs)
                elif touches_variable(kind):
                    self._variables_among(inputs)
                call = self._add(kind, inputs, outputs)
                call.attrs = attrs or ()
                if _internals.is_stateful(kind) and not touches_variable(kind):
                    call.results = outputs
        finally:
            self.muted = False

    def call(self, function: Any, inputs: Sequence[Any]) -> Any:
        """Make a call of a traced function, as a part of the step."""
        self.muted = True
        try:
            with self._containment:
                read_only = _internals.read_only_inputs(function.graph)
                self._variables_among(inputs)
                written = [each for n, each in enumerate(inputs) if n not in read_only]
                self.written.update(dict.fromkeys(self._variables_among(written)))
            outputs = _internals.call_function(function, *inputs)
            with self._containment:
                self._add("PartitionedCall", inputs, outputs or ()).graphs = [function.graph]
            return outputs
        finally:
            self.muted = False

    def gradient(
        self, differentiate: Callable[[], Any], kind: str, inputs: Any, outputs: Any
    ) -> Any:
        made: list[TfCall | None] = []
        with self._containment:
            made += [self._makers.get(key) for key in _keys(outputs)]
            made += [self._readers.get((kind, key)) for key in _keys(inputs)]
        self._forward.append(forward := next(filter(None, made), None))
        if forward is not None:
            self._differentiated.add(id(forward))
        try:
            return differentiate()
        finally:
            self._forward.pop()

    def trained(self, result: Any) -> int:
        """Return 0 if no gradient flowed through it, and 2 if it was made before the first was."""
        if not self._differentiated:
            return 1
        pending: list[Hashable] = [_internals.key_of(result)]
        maker, seen = self._makers.get(pending[0]), set(pending)
        while pending:
            if (call := self._makers.get(pending.pop())) is None:
                continue
            if id(call) in self._differentiated or call.graphs:
                early = takewhile(lambda each: not each.backward, self.calls)
                return 1 + any(each is maker for each in early)
            sources = set(call.inputs) - self._exact - seen
            seen |= sources
            pending += sources
        return 0

    def _after_write(self, inputs: Sequence[Any]) -> None:
        """If its old value is not known, the step cannot be undone. A new variable had none."""
        count = len(self.before or ())
        for variable in self._variables_among(inputs):
            self.written[variable] = None
            if len(self.before or ()) > count and variable.key not in self._makers:
                self.before = None

    def _variables_among(self, tensors: Sequence[Any]) -> list[TfVariable]:
        found = []
        for tensor in tensors:
            if tensor.dtype is tf.resource:
                key = _internals.key_of(tensor)
                variable = self.variables.get(key) or self._known.get(key) or variable_of(tensor)
                if variable is not None:
                    found.append(self.variables.setdefault(key, variable))
                    if self.before is not None and variable not in self.before:
                        with _internals.unrecorded():
                            self.before[variable] = variable.read()
        return found

    def _add(self, kind: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> TfCall:
        call = TfCall(kind, _keys(inputs), _keys(outputs), backward=bool(self._forward))
        self.is_whole &= len(self.calls) < MAX_OPS and len(call.inputs) == len(inputs)
        if not self.is_whole or self.before is None:
            return call
        forward = self._forward[-1] if self._forward else None
        call.stack = forward.stack if forward else user_stack(sys._getframe(2))
        for key, tensor in zip(call.inputs, inputs, strict=True):
            self._readers[kind, key] = call
            if not is_inexact(tensor):
                self._exact.add(key)
            if key not in self._makers:
                self.program.given[key] = tensor
        self._makers.update(dict.fromkeys(call.outputs, call))
        self.calls.append(call)
        return call


def _keys(tensors: Any) -> list[Hashable]:
    return [_internals.key_of(each) for each in tensors or () if isinstance(each, tf.Tensor)]
