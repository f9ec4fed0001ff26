"""Add the callback to every `model.fit`."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras

from stepgate.adapters.keras.callback import DebugCallback
from stepgate.agent.log import warn

_CALLBACKS_PLACE = 5  # In fit(x, y, batch_size, epochs, verbose, callbacks).
_installed = False


def install() -> None:
    """Wrap `keras.Model.fit`, once. Nothing connects until a model trains."""
    global _installed
    if _installed or keras.__version__.startswith("2."):
        return
    _installed = True
    original = keras.Model.fit

    @functools.wraps(original)
    def fit(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            try:
                if len(args) > _CALLBACKS_PLACE:
                    callbacks = stack.enter_context(_with_ours(args[_CALLBACKS_PLACE]))
                    args = (*args[:_CALLBACKS_PLACE], callbacks, *args[_CALLBACKS_PLACE + 1 :])
                else:
                    kwargs["callbacks"] = stack.enter_context(_with_ours(kwargs.get("callbacks")))
                if keras.backend.backend() == "torch":
                    from stepgate.adapters.torch import suspended

                    stack.enter_context(suspended())  # Building and validation too.
            except Exception as error:
                warn(f"cannot attach to this fit, so it trains undebugged: {error!r}")
            return original(model, *args, **kwargs)

    keras.Model.fit = fit


@contextmanager
def _with_ours(callbacks: Any) -> Iterator[Any]:
    """Yield the script's callbacks with one of ours among them, and leave its own list as it is."""
    container = isinstance(callbacks, keras.callbacks.CallbackList)
    present = callbacks.callbacks if container else keras.tree.flatten(callbacks or [])
    if any(isinstance(callback, DebugCallback) for callback in present):
        yield callbacks
    elif not container:
        yield [*present, DebugCallback()]
    else:
        present.append(ours := DebugCallback())
        ours.set_model(callbacks.model)
        ours.set_params(callbacks.params)
        try:
            yield callbacks
        finally:
            present.remove(ours)
