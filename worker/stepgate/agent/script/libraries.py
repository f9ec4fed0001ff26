"""What each array library's values need, to be read with no effect on the job."""

import math
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

import numpy as np

from stepgate.agent.script.objects import is_a, type_name
from stepgate_common.errors import NoValueError
from stepgate_common.frame import Array
from stepgate_common.tensors.stats import summarise
from stepgate_protos.v1.tensor_pb2 import TensorStats

MAX_ELEMENTS = 2**28
"""A larger tensor is only described, or sliced."""


class Form(NamedTuple):
    """What is known of a tensor with no look at its values."""

    dtype: str
    shape: tuple[int | None, ...]
    note: str = ""

    @property
    def size(self) -> int:
        return math.prod(length or 0 for length in self.shape)


class ArrayLibrary:
    """numpy. A subclass of its array may have overridden anything, so it is viewed as the base."""

    attributes = frozenset({"shape", "dtype", "ndim", "size"})

    def owns(self, value: Any) -> bool:
        return is_a(value, np.ndarray)

    def form(self, value: Any) -> Form:
        return Form((plain := self.values(value)).dtype.name, plain.shape)

    def attribute(self, value: Any, name: str) -> Any:
        """Return one of `attributes`."""
        return getattr(self.values(value), name)

    def item(self, value: Any, key: Any) -> Any:
        return self.values(value)[key]

    def on_host(self, value: Any) -> bool:
        """Whether its values can be read with no wait for a device."""
        return True

    def values(self, value: Any) -> Array:
        """Never write to the result. Raises NoValueError."""
        return np.ndarray.view(value, np.ndarray)

    def summary(self, value: Any) -> TensorStats:
        return summarise("", self.values(value))

    def graph_name(self, value: Any) -> str:
        """If it stands for a tensor of a static graph, return its name there."""
        return ""

    def computes(self, value: Any) -> bool:
        """Whether a call of this, or with it, is likely to run ops as the line itself runs."""
        return False

    def paused(self, *, runs_code: bool) -> AbstractContextManager[object]:
        """Keep what is done inside from being taken for a part of the step."""
        return nullcontext()


class _OtherArrays(ArrayLibrary):
    """Slicing these could add an op to a graph that is being built, so they go through numpy."""

    attributes = frozenset({"shape", "dtype"})
    _PACKAGES = ("jax.", "jaxlib.", "tensorflow.", "keras.", "stepgate.graph.")

    def owns(self, value: Any) -> bool:
        if not type_name(value, whole=True).startswith(self._PACKAGES):
            return False
        return hasattr(type(value), "__neg__") and hasattr(value, "shape")

    def form(self, value: Any) -> Form:
        dtype = getattr(value.dtype, "name", None) or str(value.dtype)
        known = getattr(value.shape, "ndims", 0) is not None
        lengths = (getattr(length, "value", length) for length in (value.shape if known else ()))
        return Form(dtype, tuple(lengths), self.graph_name(value))

    def attribute(self, value: Any, name: str) -> Any:
        return getattr(self.form(value), name)

    def on_host(self, value: Any) -> bool:
        return False

    def values(self, value: Any) -> Array:
        try:
            if self.graph_name(value) or "Tracer" in type_name(value):
                raise NoValueError("it is symbolic")
            if self.form(value).size > MAX_ELEMENTS:
                raise NoValueError(f"it has over {MAX_ELEMENTS:,} elements")
            return np.asarray(value)
        except (RuntimeError, TypeError, ValueError, NotImplementedError) as error:
            raise NoValueError(str(error).partition("\n")[0][:100].rstrip(".")) from None

    def graph_name(self, value: Any) -> str:
        return str(value.name) if type_name(value, whole=True).startswith("stepgate.") else ""


LIBRARIES = [ArrayLibrary(), _OtherArrays()]
"""An adapter adds its own."""


def library_of(value: Any) -> ArrayLibrary | None:
    return next((library for library in LIBRARIES if library.owns(value)), None)


def paused(*, runs_code: bool) -> ExitStack:
    with ExitStack() as stack:
        for library in LIBRARIES:
            stack.enter_context(library.paused(runs_code=runs_code))
        return stack.pop_all()
