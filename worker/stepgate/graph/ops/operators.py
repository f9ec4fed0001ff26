"""Which op each Python operator builds on a tensor or a variable."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stepgate.graph.framework.graph import Operand, Tensor, install_operators
from stepgate.graph.ops import binary, gathering, logic, products, slicing, unary

_PAIRED: dict[str, Callable[..., Any]] = {
    "add": binary.add,
    "sub": binary.subtract,
    "mul": binary.multiply,
    "truediv": binary.truediv,
    "floordiv": binary.floordiv,
    "mod": binary.floormod,
    "pow": binary.pow_,
    "matmul": products.matmul,
    "and": logic.logical_and,
    "or": logic.logical_or,
    "xor": logic.logical_xor,
}


def _getitem(tensor: Any, key: Any) -> Tensor:
    if isinstance(key, Operand | np.ndarray) and key.dtype == np.bool_:
        return gathering.boolean_mask(tensor, key)
    return slicing.getitem(tensor, key)


def _both_ways(name: str, build: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {
        f"__{name}__": lambda x, y: build(x, y, name=name),
        f"__r{name}__": lambda y, x: build(x, y, name=name),
    }


for _name, _build in _PAIRED.items():
    install_operators(_both_ways(_name, _build))
install_operators(
    {
        "__lt__": logic.less,
        "__le__": logic.less_equal,
        "__gt__": logic.greater,
        "__ge__": logic.greater_equal,
        "__neg__": unary.negative,
        "__abs__": unary.abs_,
        "__invert__": logic.logical_not,
        "__getitem__": _getitem,
    }
)
