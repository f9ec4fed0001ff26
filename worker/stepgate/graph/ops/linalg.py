"""Diagonals, triangles, inverses and solutions of batches of matrices."""

from typing import Any

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.base.shapes import TensorShape, merge_size
from stepgate.graph.framework.constants import convert_to_tensor
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Kernel, Operation, Tensor
from stepgate.graph.ops import (
    casts,
    creation,
    joining,
    logic,
    products,
    ranges,
    reductions,
    shaping,
)
from stepgate.graph.ops.common import (
    FLOATS,
    combine,
    ints,
    invalid,
    known_sizes,
    precisely,
    require,
)
from stepgate.graph.ops.creation import one_hot
from stepgate.graph.ops.ranges import range_
from stepgate.graph.registry import Spec, defop


def _square(matrix: Tensor) -> TensorShape:
    require(matrix, FLOATS, "matrix")
    shape = matrix.shape.with_rank_at_least(2)
    return shape[:-2] + [merge_size(shape[-1].value, shape[-2].value)] * 2


def _refusing(kernel: Kernel, message: str) -> Any:
    def run(*matrices: Any) -> Any:
        try:
            return kernel(*matrices)
        except np.linalg.LinAlgError as error:
            raise invalid(f"{message} ({error})") from None

    return precisely(run)


def _infer_solve(matrix: Tensor, rhs: Tensor) -> Spec:
    rows = _square(matrix)[:-1].merge_with(rhs.shape.with_rank_at_least(2)[:-1])
    return rhs.dtype, rows + rhs.shape[-1:]


def _inverse_gradient(op: Operation, grad: Tensor) -> list[Tensor]:
    inverse = matrix_transpose(op.outputs[0])
    return [-(inverse @ grad @ inverse)]


def _solve_gradient(op: Operation, grad: Tensor) -> list[Tensor]:
    of_rhs = solve(op.inputs[0], grad, adjoint=True)
    return [-products.matmul(of_rhs, op.outputs[0], transpose_b=True), of_rhs]


def _cholesky_gradient(op: Operation, grad: Tensor) -> list[Tensor]:
    lower = op.outputs[0]
    inner = products.matmul(lower, grad, transpose_a=True)
    inner = band_part(inner, -1, 0) - band_part(inner, 0, 0) / 2
    inverse = inv(lower)
    total = products.matmul(inverse, inner, transpose_a=True) @ inverse
    return [(total + matrix_transpose(total)) / 2]


def _diagonal_matrix(x: Any) -> Any:
    return np.where(np.eye(x.shape[-1], dtype=bool), x[..., None], np.zeros((), x.dtype))


def _diagonal_gradient(op: Operation, grad: Tensor) -> list[Tensor]:
    missing = shaping.shape(op.inputs[0]) - shaping.shape(square := matrix_diag(grad))
    padded = joining.pad(square, joining.stack([missing * 0, missing], 1))
    padded.set_shape(op.inputs[0].shape)
    return [padded]


_SINGULAR = "Input is not invertible."
_INVERSE = defop(
    "MatrixInverse",
    bind=_refusing(np.linalg.inv, _SINGULAR),
    infer=lambda x: (x.dtype, _square(x)),
    grad=_inverse_gradient,
)
_SOLVE = defop(
    "MatrixSolve",
    bind=_refusing(np.linalg.solve, _SINGULAR),
    infer=_infer_solve,
    grad=_solve_gradient,
    same_dtype=True,
)
_DETERMINANT = defop(
    "MatrixDeterminant",
    bind=precisely(np.linalg.det),
    infer=lambda x: (x.dtype, _square(x)[:-2]),
    grad=lambda op, grad: [(grad * op.outputs[0])[..., None, None] * inv(op.inputs[0], True)],
)
_CHOLESKY = defop(
    "Cholesky",
    bind=_refusing(np.linalg.cholesky, "Cholesky decomposition was not successful."),
    infer=lambda x: (x.dtype, _square(x)),
    grad=_cholesky_gradient,
)
_SWAP = defop(
    "MatrixTranspose",
    kernel=lambda x: x.swapaxes(-1, -2),
    infer=lambda x: (x.dtype, x.shape.with_rank_at_least(2)[:-2] + x.shape[:-3:-1]),
    grad=lambda op, grad: [matrix_transpose(grad)],
)
_DIAG = defop(
    "MatrixDiag",
    kernel=_diagonal_matrix,
    infer=lambda x: (x.dtype, x.shape.with_rank_at_least(1) + x.shape[-1:]),
    grad=lambda op, grad: [matrix_diag_part(grad)],
)
_DIAG_PART = defop(
    "MatrixDiagPart",
    kernel=lambda x: np.diagonal(x, 0, -2, -1).copy(),
    infer=lambda x: (
        x.dtype,
        x.shape.with_rank_at_least(2)[:-2].concatenate(
            [combine(min, [x.shape[-2].value, x.shape[-1].value])]
        ),
    ),
    grad=_diagonal_gradient,
)


def matrix_transpose(a: Any, name: str | None = None) -> Tensor:
    return _SWAP(a, name=name or "matrix_transpose")


def inv(input: Any, adjoint: bool = False, name: str | None = None) -> Tensor:
    return _INVERSE(matrix_transpose(input) if adjoint else input, name=name)


def solve(matrix: Any, rhs: Any, adjoint: bool = False, name: str | None = None) -> Tensor:
    return _SOLVE(matrix_transpose(matrix) if adjoint else matrix, rhs, name=name)


def det(input: Any, name: str | None = None) -> Tensor:
    return _DETERMINANT(input, name=name)


def cholesky(input: Any, name: str | None = None) -> Tensor:
    return _CHOLESKY(input, name=name)


def matrix_diag(diagonal: Any, name: str | None = None) -> Tensor:
    return _DIAG(diagonal, name=name or "diag")


def matrix_diag_part(input: Any, name: str | None = None) -> Tensor:
    return _DIAG_PART(input, name=name or "diag_part")


def diag(diagonal: Any, name: str | None = None) -> Tensor:
    """Return the tensor of twice the rank whose diagonal is `diagonal`."""
    with name_scope(name, "Diag", [diagonal]) as scope:
        sizes = joining.concat([shaping.shape(diagonal)] * 2, 0)
        return shaping.reshape(matrix_diag(shaping.reshape(diagonal, [-1])), sizes, scope)


def diag_part(input: Any, name: str | None = None) -> Tensor:
    """The reverse of `diag`."""
    with name_scope(name, "DiagPart", [input]) as scope:
        x = convert_to_tensor(input)
        half = len(known_sizes(x, "tf.diag_part")) // 2
        x.shape[:half].assert_is_compatible_with(x.shape[half:])
        sizes = shaping.shape(x)[:half]
        matrix = shaping.reshape(x, [reductions.reduce_prod(sizes)] * 2)
        return shaping.reshape(matrix_diag_part(matrix), sizes, scope)


def trace(x: Any, name: str | None = None) -> Tensor:
    with name_scope(name, "Trace", [x]) as scope:
        return reductions.reduce_sum(matrix_diag_part(x), -1, name=scope)


def band_part(input: Any, num_lower: Any, num_upper: Any, name: str | None = None) -> Tensor:
    """Keep so many diagonals below and above the main one; a negative number keeps all."""
    with name_scope(name, "MatrixBandPart", [input, num_lower, num_upper]) as scope:
        x = convert_to_tensor(input)
        lower, upper = casts.to_int32(num_lower), casts.to_int32(num_upper)
        rows, columns = (ranges.range_(shaping.length(x, axis)) for axis in (-2, -1))
        below = rows[:, None] - columns
        kept = ((lower < 0) | (below <= lower)) & ((upper < 0) | (-below <= upper))
        return logic.where_v2(kept, x, creation.zeros([], x.dtype), scope)


def eye(
    num_rows: Any,
    num_columns: Any = None,
    batch_shape: Any = None,
    dtype: Any = dtypes.float32,
    name: str | None = None,
) -> Tensor:
    with name_scope(name, "eye", [num_rows, num_columns, batch_shape]):
        columns = num_rows if num_columns is None else num_columns
        matrix = one_hot(range_(num_rows), columns, dtype=dtype)
        if batch_shape is None:
            return matrix
        sizes = joining.concat([ints(batch_shape), shaping.shape(matrix)], 0)
        return shaping.broadcast_to(matrix, sizes)
