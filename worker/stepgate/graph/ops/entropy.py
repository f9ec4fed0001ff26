"""Softmax, and the cross-entropies that are computed from logits."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stepgate.graph.base.shapes import broadcast_shapes
from stepgate.graph.framework.constants import convert_alike, convert_to_tensor
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Kernel, Operation, Tensor
from stepgate.graph.ops import activations, binary, casts, logic, reductions, shaping, unary
from stepgate.graph.ops.basic import stop_gradient
from stepgate.graph.ops.common import (
    FLOATS,
    INDICES,
    either,
    given,
    invalid,
    precisely,
    replaced,
    require,
    show,
    static_int,
    widened,
)
from stepgate.graph.registry import OpDef, Spec, defop


def _exponentials(logits: Any, axis: int) -> tuple[Any, Any, Any]:
    """Return the logits less their largest, the exponentials of that, and their sum."""
    shifted = logits - np.maximum.reduce(logits, axis, keepdims=True, initial=-np.inf)
    powers = np.exp(shifted)
    return shifted, powers, np.add.reduce(powers, axis, keepdims=True)


def _softmax(logits: Any, axis: int) -> Any:
    _, powers, total = _exponentials(logits, axis)
    return powers / total


def _log_softmax(logits: Any, axis: int) -> Any:
    shifted, _, total = _exponentials(logits, axis)
    return shifted - np.log(total)


def _along(kernel: Kernel) -> Callable[[Operation], Kernel]:
    def bind(op: Operation) -> Kernel:
        axis = op.attrs["axis"]
        return widened(lambda *values: kernel(*values, axis), op.outputs[0].dtype)

    return bind


def _infer_softmax(logits: Tensor, *, axis: int) -> Spec:
    replaced(logits.shape.sizes, axis)
    return require(logits, FLOATS, "logits"), logits.shape


def _through_softmax(probabilities: Tensor, grad: Tensor, axis: int) -> Tensor:
    return (grad - reductions.reduce_sum(grad * probabilities, axis, True)) * probabilities


def _log_softmax_gradient(op: Operation, grad: Tensor) -> list[Tensor]:
    total = reductions.reduce_sum(grad, op.attrs["axis"], True)
    return [grad - total * unary.exp(op.outputs[0])]


def _normalizer(op_def: OpDef) -> Callable[..., Tensor]:
    def build(logits: Any, axis: Any = None, name: str | None = None, dim: Any = None) -> Tensor:
        axis = either("axis", axis, "dim", dim)
        return op_def(logits, name=name, axis=-1 if axis is None else static_int(axis, "axis"))

    return build


softmax = _normalizer(
    defop(
        "Softmax",
        bind=_along(_softmax),
        infer=_infer_softmax,
        grad=lambda op, grad: [_through_softmax(op.outputs[0], grad, op.attrs["axis"])],
        args=("logits",),
    )
)
log_softmax = _normalizer(
    defop(
        "LogSoftmax",
        bind=_along(_log_softmax),
        infer=_infer_softmax,
        grad=_log_softmax_gradient,
        args=("logits",),
    )
)


def _dense_entropy(logits: Any, labels: Any, axis: int) -> tuple[Any, Any]:
    if logits.shape != labels.shape:
        try:
            logits, labels = np.broadcast_arrays(logits, labels)
        except ValueError:
            raise invalid(
                "logits and labels must be broadcastable: "
                f"logits_size={show(logits.shape)} labels_size={show(labels.shape)}"
            ) from None
    shifted, powers, total = _exponentials(logits, axis)
    return np.add.reduce(labels * (np.log(total) - shifted), axis), powers / total - labels


def _infer_dense(logits: Tensor, labels: Tensor, *, axis: int) -> list[Spec]:
    shape, dtype = broadcast_shapes(logits.shape, labels.shape), require(logits, FLOATS, "logits")
    return [(dtype, replaced(shape.sizes, axis)), (dtype, shape)]


def _sparse_entropy(logits: Any, labels: Any) -> tuple[Any, Any]:
    if labels.shape != logits.shape[:-1]:
        raise invalid(
            "logits and labels must have the same first dimension, got logits shape "
            f"{show(logits.shape)} and labels shape {show(labels.shape)}"
        )
    classes, flat = logits.shape[-1], labels.ravel()
    if flat.size and (flat.min() < 0 or flat.max() >= classes):
        raise invalid(
            f"Received a label value of {flat[(flat < 0) | (flat >= classes)][0]} which is "
            f"outside the valid range of [0, {classes})."
        )
    shifted, powers, total = _exponentials(logits.reshape(len(flat), classes), 1)
    targets = np.arange(len(flat)), flat
    powers /= total
    powers[targets] -= 1
    loss = np.log(total[:, 0]) - shifted[targets]
    return loss.reshape(labels.shape), powers.reshape(logits.shape)


def _infer_sparse(logits: Tensor, labels: Tensor) -> list[Spec]:
    require(labels, INDICES, "labels")
    dtype, rank = require(logits, FLOATS, "logits"), logits.shape.with_rank_at_least(1).rank
    if rank is not None and labels.shape.rank not in (None, rank - 1):
        raise ValueError(
            f"Rank mismatch: `labels.shape.rank` must equal `logits.shape.rank - 1`, but they are "
            f"{labels.shape.rank} and {rank}"
        )
    return [(dtype, logits.shape[:-1].merge_with(labels.shape)), (dtype, logits.shape)]


def _logits_gradient(op: Operation, of_loss: Tensor, of_slope: Tensor, axis: int) -> Tensor:
    """Only a second derivative sends a gradient to the op's second output, its slope."""
    grad = shaping.expand_dims(of_loss, axis) * op.outputs[1]
    if of_slope.op.type == "ZerosLike" or (
        of_slope.op.type == "Const" and not of_slope.constant.any()
    ):
        return grad
    return grad + _through_softmax(softmax(op.inputs[0], axis), of_slope, axis)


def _dense_gradient(op: Operation, of_loss: Tensor, of_slope: Tensor) -> list[Tensor]:
    (logits, labels), axis = op.inputs, op.attrs["axis"]
    of_labels = shaping.expand_dims(of_loss, axis) * -log_softmax(logits, axis) - of_slope
    return [
        shaping.unbroadcast(_logits_gradient(op, of_loss, of_slope, axis), logits, labels),
        shaping.unbroadcast(of_labels, labels, logits),
    ]


_DENSE = defop(
    "SoftmaxCrossEntropyWithLogits",
    bind=_along(_dense_entropy),
    infer=_infer_dense,
    grad=_dense_gradient,
)
_SPARSE = defop(
    "SparseSoftmaxCrossEntropyWithLogits",
    bind=precisely(_sparse_entropy),
    infer=_infer_sparse,
    grad=lambda op, of_loss, of_slope: [_logits_gradient(op, of_loss, of_slope, -1), None],
    args=("logits", "labels"),
)


def softmax_cross_entropy_with_logits_v2(
    labels: Any, logits: Any, axis: Any = None, name: str | None = None, dim: Any = None
) -> Tensor:
    """Cross-entropy with a distribution over classes; gradients reach the labels too."""
    axis = either("axis", axis, "dim", dim)
    with name_scope(name, "softmax_cross_entropy_with_logits", [logits, labels]) as scope:
        logits = convert_to_tensor(logits, name="logits")
        labels = casts.cast(convert_to_tensor(labels, name="labels"), logits.dtype)
        return _DENSE(logits, labels, name=scope, axis=-1 if axis is None else axis)


def softmax_cross_entropy_with_logits(
    labels: Any = None,
    logits: Any = None,
    dim: int | None = None,
    name: str | None = None,
    axis: int | None = None,
) -> Tensor:
    """Cross-entropy with a distribution over classes; gradients reach only the logits."""
    given("tf.nn.softmax_cross_entropy_with_logits", labels=labels, logits=logits)
    with name_scope(name, "softmax_cross_entropy_with_logits_sg", [logits, labels]) as scope:
        labels = stop_gradient(labels, "labels_stop_gradient")
    return softmax_cross_entropy_with_logits_v2(labels, logits, axis, scope, dim)


def sparse_softmax_cross_entropy_with_logits(
    labels: Any = None, logits: Any = None, name: str | None = None
) -> Tensor:
    """Cross-entropy with one class number for each example."""
    given("tf.nn.sparse_softmax_cross_entropy_with_logits", labels=labels, logits=logits)
    with name_scope(name, _SPARSE.type, [labels, logits]):
        return _SPARSE(logits, labels, name=name)


def _matched(labels: Any, logits: Any) -> list[Tensor]:
    logits, labels = convert_alike([logits, labels], ["logits", "labels"])
    if not labels.shape.is_compatible_with(logits.shape):
        raise ValueError(
            f"`logits` and `labels` must have the same shape, received "
            f"({logits.shape} vs {labels.shape})."
        )
    return [labels, logits]


def sigmoid_cross_entropy_with_logits(
    labels: Any = None, logits: Any = None, name: str | None = None
) -> Tensor:
    """Cross-entropy of independent yes-or-no labels, without overflow at large logits."""
    given("tf.nn.sigmoid_cross_entropy_with_logits", labels=labels, logits=logits)
    with name_scope(name, "logistic_loss", [logits, labels]) as scope:
        z, x = _matched(labels, logits)
        # Unlike relu and abs, a choice keeps the gradient right at zero.
        positive = x >= 0
        hinge, tail = logic.where_v2(positive, x, 0), logic.where_v2(positive, -x, x)
        return binary.add(hinge - x * z, unary.log1p(unary.exp(tail)), scope)


def weighted_cross_entropy_with_logits(
    labels: Any = None,
    logits: Any = None,
    pos_weight: Any = None,
    name: str | None = None,
    targets: Any = None,
) -> Tensor:
    """The sigmoid cross-entropy, with the loss of positive labels scaled by `pos_weight`."""
    labels = either("labels", labels, "targets", targets)
    function = "tf.nn.weighted_cross_entropy_with_logits"
    given(function, labels=labels, logits=logits, pos_weight=pos_weight)
    with name_scope(name, "logistic_loss", [logits, labels]) as scope:
        z, x = _matched(labels, logits)
        weight = 1 + (convert_to_tensor(pos_weight, x.dtype) - 1) * z
        tail = unary.log1p(unary.exp(-abs(x))) + activations.relu(-x)
        return binary.add((1 - z) * x, weight * tail, scope)
