"""A step's variables, by their handles: their names, copies of them, and the check on them."""

import gc
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from traceback import walk_stack
from typing import Any

import numpy as np
import tensorflow as tf

from stepgate.adapters.compiled.frame import LOSS
from stepgate.adapters.tensorflow import _internals
from stepgate.adapters.tensorflow_graphs import compiled
from stepgate.adapters.unique_names import UniqueNames
from stepgate.agent.usercode import is_user_file, locals_of
from stepgate_common.frame import Array

_RUNNING = re.compile(r"moving_|running_")
_RANDOM = re.compile(r"seed_generator|StateVar")


@dataclass(eq=False)
class TfVariable:
    handle: Any
    dtype: Any
    shape: tuple[int, ...]
    name: str = "Variable"
    trainable: bool = False

    @property
    def size(self) -> int:
        return int(np.prod(self.shape).clip(0)) * (self.dtype.size if self.dtype.is_numeric else 8)

    @property
    def is_checked(self) -> bool:
        """A metric's sums may rightly hold a NaN."""
        return bool(is_inexact(self) and (self.trainable or _RUNNING.search(self.name)))

    @property
    def is_random(self) -> bool:
        return bool(_RANDOM.search(self.name))

    @property
    def key(self) -> int:
        return _internals.key_of(self.handle)

    def read(self) -> Any:
        """It shares the variable's memory, until an update writes to that."""
        return tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)

    def write(self, value: Any) -> None:
        tf.raw_ops.AssignVariableOp(resource=self.handle, value=value)


def variable_of(handle: Any) -> TfVariable | None:
    form = _internals.variable_form(handle) if handle.dtype is tf.resource else None
    return form and TfVariable(handle, *form)


def find_variables(objects: Iterable[Any] | None = None) -> dict[int, TfVariable]:
    """Name some `tf.Variable`s, or with none given all that there are. They go by their handles."""
    if objects is None:
        objects = [each for each in gc.get_objects() if issubclass(type(each), tf.Variable)]
    by_handle = {}
    in_script: dict[int, str] = {}
    for frame, _ in walk_stack(sys._getframe()):
        if is_user_file(frame.f_code.co_filename):
            for name, value in (*frame.f_globals.items(), *locals_of(frame)):
                in_script.setdefault(id(value), name)
    for whole in objects:
        for part in vars(whole).get("_values") or [whole]:
            handle = vars(part).get("_handle")
            is_eager = isinstance(handle, tf.Tensor) and not tf.is_symbolic_tensor(handle)
            if is_eager and (found := variable_of(handle)) is not None:
                by_handle[_internals.key_of(handle)] = found
                name = part.name.removesuffix(":0")
                found.name = in_script.get(id(whole), name) if name == "Variable" else name
                found.trainable = bool(part.trainable)
    return by_handle


class StepState:
    """The variables that a step reads, and those of them that it writes."""

    def __init__(self, variables: Sequence[TfVariable], written: Sequence[TfVariable]) -> None:
        names = UniqueNames([LOSS])
        self.named = {names.unique(each.name): each for each in variables}
        self.names = {each: name for name, each in self.named.items()}
        self.written, self.size = written, sum(each.size for each in written)
        self.checked = [each for each in written if each.is_checked]
        self.trains = any(each.trainable for each in self.checked)

    @cached_property
    def _copy(self) -> Callable[[], list[Any]]:
        return compiled(lambda: [each.read() for each in self.written])

    def copies(self) -> dict[TfVariable, Any]:
        return dict(zip(self.written, self._copy(), strict=True)) if self.written else {}

    @cached_property
    def _sums(self) -> Callable[[Any], Any]:
        def sums(loss: Any) -> Any:
            totals = (
                tf.cast(tf.reduce_sum(_widened(each.read())), tf.float64) for each in self.checked
            )
            return tf.stack([loss, *totals])

        return compiled(sums, tf.TensorSpec((), tf.float64))

    def check(self, loss: Any) -> tuple[float, list[TfVariable]]:
        """Return the loss, and the variables that may not be finite, in one wait."""
        row: Array = self._sums(tf.cast(0.0 if loss is None else loss, tf.float64)).numpy()
        return float(row[0]), [self.checked[n] for n in np.flatnonzero(~np.isfinite(row[1:]))]


def is_inexact(value: Any) -> bool:
    return bool(value.dtype.is_floating or value.dtype.is_complex)


def real_parts(value: Any) -> Any:
    """Return a value as it is, or a complex one's two parts."""
    return tf.stack([tf.math.real(value), tf.math.imag(value)]) if value.dtype.is_complex else value


def _widened(value: Any) -> Any:
    value = real_parts(value)
    return tf.cast(value, tf.float32) if value.dtype.size < 4 else value
