"""Keeps the results of kernels in their declared types on numpy 1.

There a Python number widens a scalar: `np.float32(1) / 2` is a float64. numpy 1.26 has a switch
for numpy 2's rules, but it would change the arithmetic of the script too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stepgate.graph.base.dtypes import DType

_WIDENS_SCALARS = np.__version__.startswith("1.")


def _as_type(value: Any, dtype: np.dtype[Any]) -> Any:
    return value if getattr(value, "dtype", dtype) == dtype else value.astype(dtype)


def keeping_types(
    kernel: Callable[..., Any], dtypes: Sequence[DType], returns_sequence: bool
) -> Callable[..., Any]:
    """Return a kernel whose numeric results have these types."""
    if not _WIDENS_SCALARS or not any(dtype.is_floating or dtype.is_integer for dtype in dtypes):
        return kernel
    types = [dtype.np for dtype in dtypes]

    def one(*values: Any) -> Any:
        return _as_type(kernel(*values), types[0])

    def several(*values: Any) -> Any:
        results = kernel(*values)
        # The plan reports a wrong number of results.
        return list(map(_as_type, results, types)) if len(results) == len(types) else results

    return several if returns_sequence else one
