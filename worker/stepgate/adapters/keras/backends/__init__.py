"""What differs between Keras's backends. Each module imports only its own framework."""

import importlib
from typing import Any

import keras

from stepgate.adapters.keras.backends.base import Backend
from stepgate_common.errors import UnsupportedError

BACKENDS = ("jax", "tensorflow", "torch")


def backend_for(model: Any) -> Backend:
    name = keras.backend.backend()
    if name not in BACKENDS:
        raise UnsupportedError(f"Keras's {name} backend is not one of {', '.join(BACKENDS)}.")
    backend: Backend = importlib.import_module(f"{__name__}.{name}").Backend(model)
    return backend
