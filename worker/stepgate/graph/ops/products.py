"""Matrix products and tensor contractions."""

import math
import string
from typing import Any

import numpy as np

from stepgate.graph.base.namespace import unsupported
from stepgate.graph.base.shapes import broadcast_shapes, merge_size
from stepgate.graph.framework.constants import convert_alike
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Kernel, Operation, Tensor
from stepgate.graph.ops import creation, ranges, shaping, transposition
from stepgate.graph.ops.basic import ones_like
from stepgate.graph.ops.common import (
    NUMBERS,
    axis_in,
    invalid,
    known_sizes,
    require,
    show,
    static,
    static_ints,
    widened,
)
from stepgate.graph.registry import Spec, defop


def _bind_matmul(op: Operation) -> Kernel:
    flip_a, flip_b = op.attrs["transpose_a"], op.attrs["transpose_b"]
    batched = op.type != "MatMul"

    def multiply(a: Any, b: Any) -> Any:
        if a.ndim < 2 or b.ndim < 2:
            raise invalid(f"In[0] {show(a.shape)} and In[1] {show(b.shape)} must be matrices")
        try:
            return (a.swapaxes(-1, -2) if flip_a else a) @ (b.swapaxes(-1, -2) if flip_b else b)
        except ValueError:
            problem = "Matrix size-incompatible"
            if batched and a.shape[-1 - flip_a] == b.shape[-2 + flip_b]:
                problem = "In[0] and In[1] must have compatible batch dimensions"
            raise invalid(f"{problem}: In[0]: {show(a.shape)}, In[1]: {show(b.shape)}") from None

    return widened(multiply, op.outputs[0].dtype)


def _infer_matmul(a: Tensor, b: Tensor, *, transpose_a: bool, transpose_b: bool) -> Spec:
    require(a, NUMBERS, "a")
    for matrix in (a, b):
        if matrix.shape.rank in (0, 1):
            raise ValueError(f"Shape must be rank 2 but is rank {matrix.shape.rank}")
    rows, inner_a = (a.shape.sizes or (None, None))[-2:][:: -1 if transpose_a else 1]
    inner_b, columns = (b.shape.sizes or (None, None))[-2:][:: -1 if transpose_b else 1]
    merge_size(inner_a, inner_b)
    return a.dtype, broadcast_shapes(a.shape[:-2], b.shape[:-2]).concatenate([rows, columns])


def _matmul_gradient(op: Operation, grad: Tensor) -> list[Tensor]:
    a, b = op.inputs
    flip_a, flip_b = op.attrs["transpose_a"], op.attrs["transpose_b"]
    da = matmul(b, grad, flip_b, True) if flip_a else matmul(grad, b, False, not flip_b)
    db = matmul(grad, a, True, flip_a) if flip_b else matmul(a, grad, not flip_a, False)
    return [da, db] if op.type == "MatMul" else [shaping.sum_like(da, a), shaping.sum_like(db, b)]


_MATMUL, _BATCH_MATMUL = (
    defop(type, bind=_bind_matmul, infer=_infer_matmul, grad=_matmul_gradient)
    for type in ("MatMul", "BatchMatMulV2")
)


def matmul(
    a: Any,
    b: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    a_is_sparse: bool = False,
    b_is_sparse: bool = False,
    output_type: Any = None,
    name: str | None = None,
) -> Tensor:
    """Multiply matrices, or batches of them. The `is_sparse` hints do not change the result."""
    unsupported("tf.matmul", output_type=output_type)
    if (transpose_a and adjoint_a) or (transpose_b and adjoint_b):
        raise ValueError("Only one of `transpose` and `adjoint` can be True for each matrix.")
    with name_scope(name, "MatMul", [a, b]) as scope:
        a, b = convert_alike([a, b], ["a", "b"])
        if a.dtype.is_complex:
            unsupported("complex tf.matmul", adjoint=adjoint_a or adjoint_b or None)
        plain = all(rank is not None and rank <= 2 for rank in (a.shape.rank, b.shape.rank))
        return (_MATMUL if plain else _BATCH_MATMUL)(
            a,
            b,
            name=scope,
            transpose_a=bool(transpose_a or adjoint_a),
            transpose_b=bool(transpose_b or adjoint_b),
        )


def matvec(
    a: Any, b: Any, transpose_a: bool = False, adjoint_a: bool = False, name: str | None = None
) -> Tensor:
    with name_scope(name, "MatVec", [a, b]):
        column = shaping.expand_dims(convert_alike([a, b])[1], -1)
        return shaping.squeeze(matmul(a, column, transpose_a, adjoint_a=adjoint_a), -1)


def _infer_einsum(*operands: Tensor, terms: tuple[str, ...], result: str) -> Spec:
    sizes: dict[str, int | None] = {}
    for term, operand in zip(terms, operands, strict=True):
        for label, size in zip(term, operand.shape.with_rank(len(term)).as_list(), strict=True):
            sizes[label] = broadcast_shapes([sizes.get(label, 1)], [size]).as_list()[0]
    return require(operands[0], NUMBERS), [sizes[label] for label in result]


def _bind_einsum(op: Operation) -> Kernel:
    equation = f"{','.join(op.attrs['terms'])}->{op.attrs['result']}"
    # Planning pays only when it can hand the work to a matrix product.
    plan = len(op.inputs) > 1
    return widened(lambda *xs: np.einsum(equation, *xs, optimize=plan), op.outputs[0].dtype)


def _einsum_gradient(op: Operation, grad: Tensor) -> list[Tensor]:
    pairs = list(zip(op.attrs["terms"], op.inputs, strict=True))
    grads = []
    for index, (term, x) in enumerate(pairs):
        factors = [(op.attrs["result"], grad), *pairs[:index], *pairs[index + 1 :]]
        fresh, target = _unused_labels("".join(op.attrs["terms"])), ""
        for axis, label in enumerate(term):
            if label in target:  # The operand's diagonal was taken.
                target += fresh.pop()
                size = shaping.length(x, axis)
                diagonal = creation.one_hot(ranges.range_(size), size, dtype=x.dtype)
                factors.append((label + target[-1], diagonal))
            else:
                target += label
        if set(target) - set("".join(labels for labels, _ in factors[1:]) + op.attrs["result"]):
            factors.append((target, ones_like(x)))
        terms, tensors = zip(*factors, strict=True)
        total = _EINSUM(*tensors, terms=terms, result=target)
        grads.append(shaping.sum_like(total, x))
    return grads


_EINSUM = defop("Einsum", bind=_bind_einsum, infer=_infer_einsum, grad=_einsum_gradient)


def _unused_labels(used: str) -> list[str]:
    return [label for label in string.ascii_letters if label not in used]


def einsum(
    equation: str, *inputs: Any, optimize: Any = "greedy", name: str | None = None
) -> Tensor:
    """Contract tensors in Einstein's notation. `optimize` does not change the result."""
    left, arrow, result = "".join(equation.split()).partition("->")
    terms = left.split(",")
    if len(terms) != len(inputs):
        raise ValueError(f"Got {len(inputs)} inputs for equation {equation}, not {len(terms)}.")
    with name_scope(name, "einsum", inputs):
        operands = convert_alike(inputs)
        spare, batch = "".join(_unused_labels(equation)), ""
        if not arrow:
            once = sorted(c for c in set(left) if c.isalpha() and left.count(c) == 1)
            result = "..." + "".join(once)
        for index, term in enumerate(terms):
            if "..." in term:
                count = len(known_sizes(operands[index], "tf.einsum")) - len(term) + 3
                labels = spare[: max(count, 0)][::-1]
                terms[index], batch = term.replace("...", labels), max(batch, labels, key=len)
        result = result.replace("...", batch)
        used = set("".join(terms))
        if used - set(string.ascii_letters) or set(result) - used or len(set(result)) < len(result):
            raise ValueError(f"The equation {equation} is not valid; write one like 'ij,jk->ik'.")
        return _EINSUM(*operands, terms=tuple(terms), result=result)


def tensordot(a: Any, b: Any, axes: Any, name: str | None = None) -> Tensor:
    """Sum products over the last `axes` axes of `a` and the first of `b`, or over two lists."""
    with name_scope(name, "Tensordot", [a, b]) as scope:
        a, b = convert_alike([a, b], ["a", "b"])
        rank_a, rank_b = (len(known_sizes(x, "tf.tensordot")) for x in (a, b))
        axes = axes if isinstance(axes, list | tuple) else static(axes, "axes")
        if isinstance(axes, int):
            if not 0 <= axes <= min(rank_a, rank_b):
                raise ValueError(f"`axes` must be between 0 and the rank, but is {axes}.")
            axes = [range(rank_a - axes, rank_a), range(axes)]
        over_a, over_b = (static_ints(side, "axes") for side in axes)
        if len(over_a) != len(over_b):
            raise ValueError(f"Different number of contraction axes: {over_a} and {over_b}.")
        left, free_a = _as_matrix(a, [axis_in(axis, rank_a) for axis in over_a])
        right, free_b = _as_matrix(b, [axis_in(axis, rank_b) for axis in over_b])
        return shaping.reshape(matmul(left, right, transpose_b=True), free_a + free_b, scope)


def _as_matrix(x: Tensor, summed: list[int]) -> tuple[Tensor, list[Any]]:
    """Return `x` with its summed axes as columns, and the sizes of the others."""
    free = [axis for axis in range(len(x.shape)) if axis not in summed]
    rows, columns = ([shaping.length(x, axis) for axis in axes] for axes in (free, summed))
    if free + summed != sorted(free + summed):
        x = transposition.transpose(x, free + summed)
    return shaping.reshape(x, [math.prod(rows), math.prod(columns)]), rows
