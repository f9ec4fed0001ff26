"""What differs between Keras's backends. Each module imports only its own framework."""

import importlib
from typing import Any

import keras

from stepgate.adapters.keras.backends.base import KerasBackend
from stepgate_common.errors import UnsupportedError

BACKENDS = {"jax": "JaxBackend", "tensorflow": "TensorFlowBackend", "torch": "TorchBackend"}
"""Each backend's module, and the class in it."""


def backend_for(model: Any) -> KerasBackend:
    name = keras.backend.backend()
    if name not in BACKENDS:
        raise UnsupportedError(f"Keras's {name} backend is not one of {', '.join(BACKENDS)}.")
    module = importlib.import_module(f"{__name__}.{name}")
    backend: KerasBackend = getattr(module, BACKENDS[name])(model)
    return backend
