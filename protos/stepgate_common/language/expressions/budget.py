"""What one expression may spend. Every function pays before it allocates."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from stepgate_common.errors import ExpressionError
from stepgate_common.frame import Array
from stepgate_common.tensors.arrays import dtype_name, is_numeric, plain_dtype

MAX_BYTES = 512 << 20
"""The memory that all results together may take, intermediate ones included."""
MAX_WORK = 1 << 29
"""The work allowed, in units of one addition."""

# numpy computes with long doubles and complex numbers one at a time.
_SLOW_TYPE_WORK = 16


def extent(shape: Iterable[int]) -> int:
    """Count a shape's elements. An empty axis counts as 1, since reducing it away makes it so."""
    return math.prod(max(1, length) for length in shape)


class Budget:
    """The memory and work that an expression has used so far."""

    def __init__(self) -> None:
        self._bytes = 0
        self._work = 0

    def spend(self, elements: int, work: int, *operands: Array) -> None:
        """Pay for `elements` new elements computed from these operands, or refuse."""
        self._bytes += elements * max(map(_result_itemsize, operands), default=8)
        slow = any(operand.dtype.char in "gFDG" for operand in operands)
        self._work += work * (_SLOW_TYPE_WORK if slow else 1)
        if self._bytes > MAX_BYTES:
            raise ExpressionError(
                f"would take the expression past its limit of {MAX_BYTES >> 20} MiB. "
                "Use a smaller slice."
            )
        if self._work > MAX_WORK:
            raise ExpressionError(
                f"would take the expression past its limit of {MAX_WORK:,} operations. "
                "Use a smaller slice."
            )

    def numbers(self, value: Any) -> Array:
        """Return a value as an array to compute with. Narrow floats become float32."""
        array = np.asarray(value)
        if not is_numeric(array):
            given = "None" if value is None else dtype_name(array)
            raise ExpressionError(f"needs numbers, not {given}. Strings can only be sliced.")
        dtype = np.dtype("float32") if array.dtype.char == "e" else plain_dtype(array.dtype)
        if dtype == array.dtype:
            return array
        self.spend(array.size, array.size, np.empty(0, dtype))
        return array.astype(dtype)


def _result_itemsize(operand: Array) -> int:
    # Ints and bools often give int64 or float64.
    return operand.itemsize if operand.dtype.kind in "fc" else max(8, operand.itemsize)
