"""Declaring an op on two tensors of one type that broadcast against each other."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from stepgate.graph.base.dtypes import DType
from stepgate.graph.base.shapes import broadcast_shapes
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.graph import Kernel, Tensor
from stepgate.graph.ops.common import invalid, require, show
from stepgate.graph.registry import Spec, defop


class Binary(Protocol):
    def __call__(self, x: Any, y: Any, name: str | None = None) -> Tensor: ...


def pairwise(
    type: str,
    function: Kernel,
    allowed: Sequence[DType],
    *,
    grad: Any = NO_GRADIENT,
    result: DType | None = None,
    name: str | None = None,
) -> Binary:
    """Declare the op, and return the function that builds it."""
    default_name = name

    def kernel(x: Any, y: Any) -> Any:
        try:
            return function(x, y)
        except ValueError:
            try:
                np.broadcast_shapes(x.shape, y.shape)
            except ValueError:
                raise invalid(f"Incompatible shapes: {show(x.shape)} vs. {show(y.shape)}") from None
            raise

    def infer(x: Tensor, y: Tensor) -> Spec:
        dtype = require(x, allowed)
        return result or dtype, broadcast_shapes(x.shape, y.shape)

    op_def = defop(type, kernel=kernel, infer=infer, grad=grad, args=("x", "y"), same_dtype=True)

    def build(x: Any, y: Any, name: str | None = None) -> Tensor:
        return op_def(x, y, name=name or default_name)

    return build
