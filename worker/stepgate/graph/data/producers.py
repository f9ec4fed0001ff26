"""Queue-fed inputs: producers that go through the data, and the functions that batch them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stepgate.graph.base import dtypes, nest
from stepgate.graph.data.lineage import ancestors
from stepgate.graph.data.queues import (
    DEQUEUE,
    FIFOQueue,
    PaddingFIFOQueue,
    QueueBase,
    RandomShuffleQueue,
)
from stepgate.graph.framework.constants import constant, convert_to_tensor, partial_value
from stepgate.graph.framework.default_graph import GraphKeys, control_dependencies, name_scope
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.op_api import ops
from stepgate.graph.ops.basic import identity
from stepgate.graph.train.queue_runner import QueueRunner, add_queue_runner
from stepgate.graph.variables.variables import Variable


def limit_epochs(tensor: Any, num_epochs: int | None = None, name: str | None = None) -> Any:
    """Return `tensor` that many times, then raise OutOfRangeError. A local variable counts."""
    if num_epochs is None:
        return tensor
    if num_epochs <= 0:
        raise ValueError(f"num_epochs must be > 0 not {num_epochs}.")
    with name_scope(name, "limit_epochs", [tensor]) as scope:
        zero = constant(0, dtypes.int64, name="Const")
        epochs = Variable(zero, False, [GraphKeys.LOCAL_VARIABLES], name="epochs")
        with control_dependencies([epochs.count_up_to(num_epochs)]):
            return identity(tensor, name=scope)


def _length(tensor: Tensor) -> int | None:
    return tensor.shape.sizes[0] if tensor.shape.sizes else None


def input_producer(
    input_tensor: Any,
    element_shape: Any = None,
    num_epochs: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    capacity: int = 32,
    shared_name: str | None = None,
    name: str | None = None,
) -> QueueBase:
    """Return a queue that is kept filled with the rows of `input_tensor`."""
    with name_scope(name, "input_producer", [input_tensor]):
        rows = convert_to_tensor(input_tensor, name="input_tensor")
        if _length(rows) == 0:
            raise ValueError("An input producer needs at least one item.")
        shape = rows.shape[1:].merge_with(element_shape)
        queue = FIFOQueue(capacity, [rows.dtype], [shape], shared_name=shared_name)
        queue.epoch_size = _length(rows)
        rows = limit_epochs(ops.random_shuffle(rows, seed=seed) if shuffle else rows, num_epochs)
        add_queue_runner(QueueRunner(queue, [queue.enqueue_many([rows])]))
        return queue


def string_input_producer(string_tensor: Any, *args: Any, **kwargs: Any) -> QueueBase:
    return input_producer(convert_to_tensor(string_tensor, dtypes.string), [], *args, **kwargs)


def range_input_producer(limit: Any, *args: Any, **kwargs: Any) -> QueueBase:
    return input_producer(ops.range(limit), [], *args, **kwargs)


def slice_input_producer(
    tensor_list: Sequence[Any],
    num_epochs: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    capacity: int = 32,
    shared_name: str | None = None,
    name: str | None = None,
) -> list[Tensor]:
    """Return one row of each tensor, a different one in each run."""
    with name_scope(name, "input_producer", tensor_list):
        tensors = [convert_to_tensor(tensor) for tensor in tensor_list]
        if not tensors:
            raise ValueError("Expected at least one tensor in slice_input_producer().")
        for tensor in tensors:
            tensor.shape[:1].assert_is_compatible_with(tensors[0].shape[:1])
        count = _length(tensors[0])
        limit = ops.shape(tensors[0])[0] if count is None else count
        queue = range_input_producer(limit, num_epochs, shuffle, seed, capacity, shared_name)
        index = queue.dequeue()
        return [ops.gather(tensor, index) for tensor in tensors]


def _epoch_size(tensors: Sequence[Tensor], enqueue_many: bool) -> int | None:
    """Return how many items these tensors put in a queue in one pass over the data."""
    sources = [op for op in ancestors(tensors) if op.op_def.source or op.type == "PyFunc"]
    if not sources:
        fixed = not any(op.op_def.random for op in ancestors(tensors))
        return _length(tensors[0]) if enqueue_many and fixed else None
    if len(sources) > 1 or sources[0].op_def is not DEQUEUE:
        return None
    upstream: int | None = sources[0].attrs["queue"].epoch_size
    taken = (partial_value(sources[0].inputs[0]) or [None])[0] if sources[0].inputs else 1
    made = _length(tensors[0]) if enqueue_many else 1
    return upstream * made // taken if upstream and made and taken else None


def _batches(
    make_queue: Callable[..., QueueBase],
    tensors_list: Sequence[Any],
    batch_size: Any,
    enqueue_many: bool,
    shapes: Any,
    smaller_final: bool,
    name: str,
    threads: int = 1,
) -> Any:
    """Feed a queue from each group of tensors on `threads` threads, and return its batches."""
    first = tensors_list[0]
    with name_scope(name, values=nest.flatten(first)) as scope:
        groups = [
            [convert_to_tensor(t) for t in (nest.flatten(g) if isinstance(g, Mapping) else g)]
            for g in tensors_list
        ]
        if not groups[0]:
            raise ValueError("Expected at least one tensor in batch().")
        shapes = shapes or [tensor.shape[int(enqueue_many) :] for tensor in groups[0]]
        queue = make_queue(dtypes=[tensor.dtype for tensor in groups[0]], shapes=shapes)
        padded = isinstance(queue, PaddingFIFOQueue)
        if not padded and not all(shape.is_fully_defined() for shape in queue.shapes):
            raise ValueError(f"All shapes must be fully defined: {queue.shapes}")
        queue.epoch_size = _epoch_size(groups[0], enqueue_many)
        enqueue = queue.enqueue_many if enqueue_many else queue.enqueue
        add_queue_runner(QueueRunner(queue, [enqueue(group) for group in groups] * threads))
        dequeue = queue.dequeue_up_to if smaller_final else queue.dequeue_many
        result = dequeue(batch_size, name=scope)
        return nest.pack_as(first, nest.flatten(result)) if isinstance(first, Mapping) else result


def _in_order(capacity: int, dynamic_pad: bool, shared_name: str | None) -> Any:
    kind = PaddingFIFOQueue if dynamic_pad else FIFOQueue
    return functools.partial(kind, capacity, shared_name=shared_name)


def _at_random(capacity: int, kept: int, seed: int | None, shared_name: str | None) -> Any:
    return functools.partial(RandomShuffleQueue, capacity, kept, seed=seed, shared_name=shared_name)


def batch(
    tensors: Any,
    batch_size: Any,
    num_threads: int = 1,
    capacity: int = 32,
    enqueue_many: bool = False,
    shapes: Any = None,
    dynamic_pad: bool = False,
    allow_smaller_final_batch: bool = False,
    shared_name: str | None = None,
    name: str | None = None,
) -> Any:
    queue = _in_order(capacity, dynamic_pad, shared_name)
    settings = (batch_size, enqueue_many, shapes, allow_smaller_final_batch)
    return _batches(queue, [tensors], *settings, name or "batch", num_threads)


def batch_join(
    tensors_list: Sequence[Any],
    batch_size: Any,
    capacity: int = 32,
    enqueue_many: bool = False,
    shapes: Any = None,
    dynamic_pad: bool = False,
    allow_smaller_final_batch: bool = False,
    shared_name: str | None = None,
    name: str | None = None,
) -> Any:
    settings = (batch_size, enqueue_many, shapes, allow_smaller_final_batch, name or "batch_join")
    return _batches(_in_order(capacity, dynamic_pad, shared_name), tensors_list, *settings)


def shuffle_batch(
    tensors: Any,
    batch_size: Any,
    capacity: int,
    min_after_dequeue: int,
    num_threads: int = 1,
    seed: int | None = None,
    enqueue_many: bool = False,
    shapes: Any = None,
    allow_smaller_final_batch: bool = False,
    shared_name: str | None = None,
    name: str | None = None,
) -> Any:
    queue = _at_random(capacity, min_after_dequeue, seed, shared_name)
    settings = (batch_size, enqueue_many, shapes, allow_smaller_final_batch)
    return _batches(queue, [tensors], *settings, name or "shuffle_batch", num_threads)


def shuffle_batch_join(
    tensors_list: Sequence[Any],
    batch_size: Any,
    capacity: int,
    min_after_dequeue: int,
    seed: int | None = None,
    enqueue_many: bool = False,
    shapes: Any = None,
    allow_smaller_final_batch: bool = False,
    shared_name: str | None = None,
    name: str | None = None,
) -> Any:
    queue = _at_random(capacity, min_after_dequeue, seed, shared_name)
    settings = (batch_size, enqueue_many, shapes, allow_smaller_final_batch)
    return _batches(queue, tensors_list, *settings, name or "shuffle_batch_join")
