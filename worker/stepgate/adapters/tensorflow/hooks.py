"""Where TensorFlow tells us of calls and gradients. Outside a watched step these pass all on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import local
from typing import Any

from stepgate.adapters.tensorflow import _internals
from stepgate.adapters.tensorflow.program import note_gradient
from stepgate.adapters.tensorflow.tape import EagerTape

OnCall = Callable[[Any, Sequence[Any]], Any]


class _Listeners(local):
    on_call: OnCall | None = None
    tape: EagerTape | None = None


_listeners = _Listeners()


@contextmanager
def watching(*, on_call: OnCall | None = None, tape: EagerTape | None = None) -> Iterator[None]:
    """Give this thread's calls of traced functions to `on_call`, or all of its ops to a tape."""
    before = _listeners.on_call, _listeners.tape
    _listeners.on_call, _listeners.tape = tape.call if tape else on_call, tape
    if tape is not None:
        _internals.add_op_callback(tape.after_op)
    try:
        yield
    finally:
        _listeners.on_call, _listeners.tape = before
        if tape is not None:
            _internals.remove_op_callback(tape.after_op)


def _call(function: Any, *inputs: Any) -> Any:
    if (on_call := _listeners.on_call) is None or not _internals.is_eager():
        return _internals.call_function(function, *inputs)
    _listeners.on_call = None
    try:
        return on_call(function, inputs)
    finally:
        _listeners.on_call = on_call


def _gradient(differentiate: Callable[[], Any], kind: str, inputs: Any, outputs: Any) -> Any:
    if not _internals.is_eager():
        return note_gradient(differentiate, kind, inputs, outputs)
    tape = _listeners.tape
    return differentiate() if tape is None else tape.gradient(differentiate, kind, inputs, outputs)


_internals.intercept_calls(_call)
_internals.intercept_gradients(_gradient)
