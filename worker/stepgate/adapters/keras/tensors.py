"""Describe a tensor or a variable of any backend."""

import math
from typing import Any

import keras
import ml_dtypes  # noqa: F401 (It gives numpy the name bfloat16.)
import numpy as np

from stepgate_common.frame import Output


def dtype_of(value: Any) -> str:
    return str(keras.backend.standardize_dtype(value.dtype))


def is_float(value: Any) -> bool:
    return "float" in dtype_of(value)


def output_of(name: str, value: Any) -> Output:
    return Output(name, dtype_of(value), tuple(value.shape))


def size_of(value: Any) -> int:
    dtype = dtype_of(value)
    return math.prod(value.shape) * (8 if dtype == "string" else int(np.dtype(dtype).itemsize))
