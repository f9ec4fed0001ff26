"""Losses over sequences of tokens, from `tf.contrib.seq2seq` and `tf.contrib.legacy_seq2seq`."""

from collections.abc import Callable, Sequence
from typing import Any

from stepgate.graph.framework.constants import convert_to_tensor
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.op_api import ops
from stepgate.graph.ops.basic import add_n

LossFunction = Callable[..., Any] | None
_TINY = 1e-12  # Keeps a sequence that has no weight from dividing by zero.


def _entropy(targets: Any, logits: Any, function: LossFunction) -> Any:
    if function is not None:
        return function(labels=targets, logits=logits)
    labels = ops.reshape(targets, [-1])
    return ops.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)


def sequence_loss(
    logits: Any,
    targets: Any,
    weights: Any,
    average_across_timesteps: bool = True,
    average_across_batch: bool = True,
    *,
    softmax_loss_function: LossFunction = None,
    name: str | None = None,
) -> Tensor:
    """The weighted cross-entropy of logits of shape [batch, time, classes]."""
    with name_scope(name, "sequence_loss", [logits, targets, weights]):
        logits = convert_to_tensor(logits)
        rows = ops.reshape(logits, [-1, ops.shape(logits)[2]])
        each = _entropy(ops.reshape(targets, [-1]), rows, softmax_loss_function)
        weighted: Tensor = ops.reshape(each, ops.shape(logits)[:2]) * weights
        axes = [0] * average_across_batch + [1] * average_across_timesteps
        if not axes:
            return weighted
        return ops.div_no_nan(ops.reduce_sum(weighted, axes), ops.reduce_sum(weights, axes))


def sequence_loss_by_example(
    logits: Sequence[Any],
    targets: Sequence[Any],
    weights: Sequence[Any],
    average_across_timesteps: bool = True,
    softmax_loss_function: LossFunction = None,
    name: str | None = None,
) -> Tensor:
    """The same for each example, from lists with one batch for each step."""
    if not len(logits) == len(targets) == len(weights):
        raise ValueError("logits, targets and weights must each have one batch for each step.")
    with name_scope(name, "sequence_loss_by_example", logits):
        steps = zip(targets, logits, weights, strict=True)
        total = add_n([_entropy(y, x, softmax_loss_function) * w for y, x, w in steps])
        return total / (add_n(list(weights)) + _TINY) if average_across_timesteps else total
