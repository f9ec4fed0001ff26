"""What the adapter needs of a backend."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import keras

from stepgate.adapters.figures import figures, from_figures
from stepgate.adapters.keras.tensors import dtype_of
from stepgate_common.frame import Array
from stepgate_common.tensors.stats import join, summarise
from stepgate_protos.v1.tensor_pb2 import TensorStats

FETCHED_WHOLE = 2**16
"""Up to this many elements, one copy to the host is quicker than a summary on the device."""
MAX_OPTIMIZERS = 64
"""So many are looked for in one list or dict."""

Function = Callable[..., Any]
Values = Sequence[Any]


class StepRunner(Protocol):
    """Takes the steps of one call of the train function past the debugger."""

    def step(self, batch: Any) -> Any:
        """Have the backend `run` one batch, and return its logs."""

    def may_group(self) -> bool:
        """Whether the next `steps_per_execution` batches may run as one."""

    def group(self, run: Callable[[], tuple[Any, int]]) -> Any:
        """Call `run`, which runs them, and gives their logs and their count.

        Return the logs; or None if it was undone, and each batch must now go through `step`.
        """


class KerasBackend(ABC):
    """Runs one model's steps. A "place" is a position in `variables`."""

    distributed = False
    """True if a step involves other replicas, so that this one can neither replay nor undo it."""
    grouped = False
    """True if what `train` gives as a batch is a whole `steps_per_execution` group."""
    own_function = False
    """True if the train function is the script's, so that each call of it is one step."""
    end_of_input: tuple[type[Exception], ...] = ()
    """What `run` raises at the end of the data, if it is given the iterator for a batch."""
    edited = False
    """Set when a console changes a value or skips a step."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.variables: list[Any] = []
        self.groups: list[int] = []
        """How many variables are trainable, not trainable, the optimizer's and the metrics'."""

    def list_variables(self) -> None:
        """List the variables that a step can change."""
        model = self.model
        groups = [
            model.trainable_variables,
            model.non_trainable_variables,
            [each for optimizer in self.optimizers() for each in optimizer.variables],
            model.metrics_variables,
        ]
        self.variables = [variable for group in groups for variable in group]
        self.groups = [len(group) for group in groups]

    def optimizers(self) -> list[Any]:
        """A model with its own step may keep more in its attributes, as a GAN does."""
        found = [self.model.optimizer]
        for value in vars(self.model).values():
            held = list(value.values()) if isinstance(value, dict) else value
            found += held[:MAX_OPTIMIZERS] if isinstance(held, list | tuple) else [held]
        return list({id(e): e for e in found if isinstance(e, keras.Optimizer)}.values())

    @abstractmethod
    def train(self, function: Function, arguments: Values, steps: StepRunner) -> Any:
        """Do what the train function would, through `steps`."""

    @abstractmethod
    def run(self, batch: Any) -> Any:
        """Run one step with Keras's own train function, and return its logs."""

    @abstractmethod
    def copies(self) -> list[Any]:
        """Return the variables' values, safe from the next step."""

    @abstractmethod
    def non_finite(self, places: Sequence[int]) -> list[int]:
        """Return those of these float variables that may hold a NaN or an Inf."""

    @abstractmethod
    def gradients(self, function: Callable[[Values], Any], values: Values) -> Values:
        """Differentiate a scalar function. A value that it does not use may get None."""

    def build(self, batch: Any) -> None:  # noqa: B027
        """Make the variables that Keras would only make inside the first step."""

    def value(self, place: int) -> Any:
        return self.variables[place].value

    def assign(self, place: int, value: Any) -> None:
        self.variables[place].assign(value)

    def isolated(self) -> AbstractContextManager[Any]:
        """Keep a replay from leaving a mark outside Keras's variables."""
        return nullcontext()

    def is_concrete(self, value: Any) -> bool:
        """Whether this is a tensor with a value, and not one that is being traced."""
        return bool(keras.ops.is_tensor(value))

    def sample(self, value: Any, limit: int) -> Array:
        """Return at most `limit` elements, and move no others off the device."""
        flat = keras.ops.reshape(value, [-1])
        return self.to_array(flat[:: -(-flat.shape[0] // limit) or 1])

    def summary(self, name: str, value: Any) -> TensorStats:
        """Summarise a tensor. Of many floats, only the figures come to the host."""
        count, dtype = math.prod(value.shape), dtype_of(value)
        if count <= FETCHED_WHOLE or "float" not in dtype:
            return summarise(name, self.to_array(value))
        wide = keras.ops.cast(value, "float64" if dtype == "float64" else "float32")
        row = [float(each) for each in figures(keras.ops, keras.ops.stop_gradient(wide))]
        return join(name, dtype, tuple(value.shape), [from_figures(row, count)])

    def to_array(self, value: Any) -> Array:
        array: Array = keras.ops.convert_to_numpy(value)
        return array
