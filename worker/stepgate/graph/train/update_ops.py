"""Turns an optimizer's arithmetic into its dense and its sparse op."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stepgate.graph.base.errors import InvalidArgumentError
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.graph import IndexedSlices, Operation, Tensor
from stepgate.graph.framework.state import Cell, OpContext
from stepgate.graph.registry import defop
from stepgate.graph.variables.variables import Variable


def sum_repeats(values: Any, indices: Any, row_count: int) -> tuple[Any, Any]:
    """Return the distinct indices of a sparse gradient, and the summed rows for each."""
    rows, positions = np.unique(indices, return_inverse=True)
    if rows.size and not 0 <= rows[0] <= rows[-1] < row_count:
        outside = rows[0] if rows[0] < 0 else rows[-1]
        raise InvalidArgumentError.of(f"Index {outside} is not in [0, {row_count})")
    summed = np.zeros(rows.shape + values.shape[1:], values.dtype)
    np.add.at(summed, positions, values)
    return rows, summed


class UpdateRule:
    """`rule(variable, *slots, gradient, *settings)` returns the new variable and slots.

    A sparse gradient moves only its own rows, unless `every_row` says that the rule also moves
    rows whose gradient is zero.
    """

    def __init__(
        self, name: str, rule: Callable[..., Sequence[Any]], slots: int, every_row: bool = False
    ) -> None:
        self._rule, self._refs, self._every_row = rule, slots + 1, every_row
        traits = {"refs": slots + 1, "gradient_input": slots + 1, "update": True}
        self._dense = defop(
            f"Apply{name}", kernel=self._apply, infer=self._infer, grad=NO_GRADIENT, **traits
        )
        self._sparse = defop(
            f"SparseApply{name}",
            kernel=self._apply_rows,
            infer=lambda *inputs: [],
            grad=NO_GRADIENT,
            **traits,
        )

    def __call__(
        self, variables: Sequence[Variable], grad: Tensor | IndexedSlices, settings: Sequence[Any]
    ) -> Operation:
        if isinstance(grad, IndexedSlices):
            return self._sparse.op(*variables, grad.values, grad.indices, *settings)
        return self._dense.op(*variables, grad, *settings)

    def _infer(self, *inputs: Tensor) -> list[Any]:
        inputs[0].shape.merge_with(inputs[self._refs].shape)
        return []

    def _apply(self, ctx: OpContext, *inputs: Any) -> None:
        cells, (grad, *settings) = inputs[: self._refs], inputs[self._refs :]
        values = [cell.read() for cell in cells]
        if values[0].shape != grad.shape:
            raise InvalidArgumentError.of(
                f"var and grad do not have the same shape: {values[0].shape} and {grad.shape}"
            )
        for cell, value in zip(cells, self._rule(*values, grad, *settings), strict=True):
            cell.write(np.asarray(value, grad.dtype))

    def _apply_rows(self, ctx: OpContext, *inputs: Any) -> None:
        cells: Sequence[Cell] = inputs[: self._refs]
        values, indices, *settings = inputs[self._refs :]
        variable = cells[0].read()
        rows, grad = sum_repeats(values, indices, len(variable))
        if self._every_row:
            dense = np.zeros_like(variable)
            dense[rows] = grad
            self._apply(ctx, *cells, dense, *settings)
            return
        updated = self._rule(*(cell.read()[rows] for cell in cells), grad, *settings)
        for cell, value in zip(cells, updated, strict=True):
            cell.write_rows(rows, value)
