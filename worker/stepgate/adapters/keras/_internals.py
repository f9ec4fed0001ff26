"""The private names of Keras that the adapter uses, each behind a name of our own.

They are probed at import, which comes straight after the script's `import keras`. So a probe makes
no layer, optimizer or tensor: that would use up an automatic name, and start the backend early.
"""

import importlib
from functools import partial
from typing import Any

import keras

from stepgate.adapters.compiled.probing import probe

RELEASE = f"Keras {keras.__version__}"
STACKS_BATCHES = tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16)
"""Whether, on JAX, the batches of one `steps_per_execution` group reach the train function as one
item: stacked, or else in an `unstacked_group`. Before, it took them one by one."""


def batch_counter(optimizer: Any) -> Any:
    """Return the variable that counts an optimizer's batches; None if that is unknown."""
    if not optimizer.gradient_accumulation_steps:
        return optimizer.iterations
    return optimizer._iterations if HAS_BATCH_COUNTER else None


def build_for(model: Any, batch: Any) -> None:
    """Make the variables of a model's optimizer and metrics, if that calls no layer anew."""
    is_graph = isinstance(model, keras.Function | keras.Sequential)
    if HAS_SYMBOLIC_BUILD and is_graph and all(each.built for each in model._flatten_layers()):
        model._symbolic_build(data_batch=batch)


def copy_mask(source: Any, target: Any) -> None:
    masks = _masks()
    if (mask := masks.get_keras_mask(source)) is not None:
        masks.set_keras_mask(target, mask)


def unstacked_group() -> type[list[Any]]:
    """Return the class of list that holds a group of batches which could not be stacked."""
    module = importlib.import_module("keras.src.trainers.data_adapters.data_adapter_utils")
    kind: type[list[Any]] = module.PartialBatchList
    return kind


def _masks() -> Any:
    return importlib.import_module("keras.src.backend.common.masking")


_probe = partial(probe, RELEASE)
_BACKEND = keras.backend.backend()

HAS_BATCH_COUNTER = _probe(
    lambda: "_iterations" in keras.Optimizer.iterations.fget.__code__.co_names,
    "a resumed fit that accumulates gradients counts its steps from 0",
)
HAS_MASKS = _probe(
    lambda: _masks().get_keras_mask and _masks().set_keras_mask,
    "a step is checked but not replayed, so no layer is named",
)
HAS_SYMBOLIC_BUILD = _BACKEND == "tensorflow" and _probe(
    lambda: keras.Model._symbolic_build and keras.Model._flatten_layers,
    "under run_eagerly, a first step that makes variables is checked, but not replayed or skipped",
)
HAS_UNSTACKED_GROUP = (
    _BACKEND == "jax"
    and STACKS_BATCHES
    and _probe(
        unstacked_group,
        "a group of steps_per_execution batches counts as one step, and is not replayed",
    )
)
