"""Queues of tensors between the threads that share a session."""

import collections
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stepgate.graph.app import logging
from stepgate.graph.base import dtypes as types
from stepgate.graph.base import errors
from stepgate.graph.base.namespace import unsupported
from stepgate.graph.base.shapes import TensorShape
from stepgate.graph.data import elements, streams
from stepgate.graph.data.elements import Component
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.constants import constant_value, convert_to_tensor
from stepgate.graph.framework.default_graph import get_default_graph, get_seed
from stepgate.graph.framework.graph import Operation, Tensor
from stepgate.graph.framework.state import InputProgress, OpContext, generator_for
from stepgate.graph.registry import defop
from stepgate_common.job_clock import JOB_CLOCK

STARVED_WARNING_SECONDS = 10.0


class _Contents:
    """One queue in one session."""

    def __init__(self, queue: "QueueBase") -> None:
        self.queue = queue
        self.items: collections.deque[Sequence[Any]] = collections.deque()
        self.changed = threading.Condition()
        self.closed = self.cancelled = self.session_closed = self.ever_filled = False
        self.writers = self.taken = 0
        self.rng = generator_for(queue.seeds)

    def close(self) -> None:
        with self.changed:
            self.session_closed = True
            self.changed.notify_all()

    def _wait(self, ready: Callable[[], bool], deadline: float | None) -> None:
        warned = False
        while not ready():
            if self.session_closed:
                raise errors.CancelledError.of("The session was closed during a queue operation.")
            left = STARVED_WARNING_SECONDS if deadline is None else deadline - JOB_CLOCK.now()
            if left <= 0:
                raise errors.DeadlineExceededError.of("Timed out waiting for notification")
            woken = self.changed.wait(left)
            if deadline is None and not (woken or warned or self.ever_filled):
                warned = True
                logging.warning(
                    "Still waiting for the queue %s, which nothing has filled. "
                    "Has the script called tf.train.start_queue_runners?",
                    self.queue.name,
                )

    def put(self, items: Sequence[Sequence[Any]], deadline: float | None) -> None:
        capacity = self.queue.capacity
        with self.changed:
            if self.closed:
                raise errors.CancelledError.of(f"Queue '{self.queue.name}' is closed.")
            self.writers += 1
            try:
                for item in items:
                    self._wait(
                        lambda: self.cancelled or capacity < 0 or len(self.items) < capacity,
                        deadline,
                    )
                    if self.cancelled:
                        raise errors.CancelledError.of("Enqueue operation was cancelled")
                    self.items.append(item)
                    self.ever_filled = True
                    self.changed.notify_all()
            finally:
                self.writers -= 1
                self.changed.notify_all()

    def _finished(self) -> bool:
        return self.closed and not self.writers

    def _readable(self) -> bool:
        return (self.closed and bool(self.items)) or len(self.items) > self.queue.min_after_dequeue

    def take(self, count: int, partial: bool, deadline: float | None) -> list[Sequence[Any]]:
        """Remove `count` items, which may be more than the capacity; on failure, none."""
        batch: list[Sequence[Any]] = []
        with self.changed:
            try:
                while len(batch) < count:
                    self._wait(lambda: self._readable() or self._finished(), deadline)
                    if not self.items:
                        if partial and batch:
                            break
                        raise errors.OutOfRangeError.of(
                            f"{type(self.queue).__name__} '{self.queue.name}' is closed and has "
                            f"insufficient elements (requested {count}, current size {len(batch)})"
                        )
                    if self.queue.shuffles:
                        index = int(self.rng.integers(len(self.items)))
                        self.items[0], self.items[index] = self.items[index], self.items[0]
                    batch.append(self.items.popleft())
                    self.changed.notify_all()
            except errors.OpError:
                self.items.extendleft(reversed(batch))
                raise
            self.taken += len(batch)
            return batch


def _contents(ctx: OpContext, queue: "QueueBase") -> _Contents:
    return ctx.state.resource(queue, lambda: _Contents(queue))


def _enqueue(ctx: OpContext, *values: Any, queue: "QueueBase", many: bool) -> None:
    copies = [np.array(value) for value in values]
    for index, (value, part) in enumerate(zip(copies, queue.components, strict=True)):
        if not part.shape.admits(value.shape[many:]):
            raise errors.InvalidArgumentError.of(
                f"Shape mismatch in tuple component {index}. Expected {part.shape}, "
                f"got {list(value.shape[many:])}"
            )
    items = [row for row, _ in streams.slices(copies)] if many else [copies]
    _contents(ctx, queue).put(items, ctx.deadline())


def _dequeue(ctx: OpContext, *count: Any, queue: "QueueBase", partial: bool) -> list[Any]:
    contents = _contents(ctx, queue)
    batch = contents.take(int(count[0]) if count else 1, partial, ctx.deadline())
    if size := queue.epoch_size:
        ctx.report(InputProgress((contents.taken - len(batch)) // size, size, len(batch)))
    if not count:
        return list(batch[0])
    columns = [[item[index] for item in batch] for index in range(len(queue.components))]
    return list(itertools.starmap(queue.stack, zip(columns, queue.components, strict=True)))


def _infer_dequeue(*count: Tensor, queue: "QueueBase", partial: bool) -> list[Any]:
    known = [None if partial or n.constant is None else int(constant_value(n)) for n in count]
    return [(part.dtype, TensorShape(known).concatenate(part.shape)) for part in queue.components]


def _close(ctx: OpContext, *, queue: "QueueBase", cancel: bool) -> None:
    contents = _contents(ctx, queue)
    with contents.changed:
        contents.closed = True
        contents.cancelled |= cancel
        contents.changed.notify_all()


_ENQUEUE = defop("QueueEnqueueV2", kernel=_enqueue, infer=lambda *a, **k: [], stateful=True)
DEQUEUE = defop(
    "QueueDequeueV2", kernel=_dequeue, infer=_infer_dequeue, grad=NO_GRADIENT, source=True
)
_CLOSE = defop("QueueCloseV2", kernel=_close, infer=lambda **attrs: [], stateful=True)
_SIZE = defop(
    "QueueSizeV2",
    kernel=lambda ctx, *, queue: np.int32(len(_contents(ctx, queue).items)),
    infer=lambda *, queue: (types.int32, ()),
    stateful=True,
)
_IS_CLOSED = defop(
    "QueueIsClosedV2",
    kernel=lambda ctx, *, queue: np.bool_(_contents(ctx, queue).closed),
    infer=lambda *, queue: (types.bool_, ()),
    stateful=True,
)


class QueueBase:
    """A bounded queue of tuples of tensors. A full one blocks writers, an empty one readers."""

    shuffles = False
    min_after_dequeue = 0
    seeds: Sequence[int | None] = (None, None)
    default_name = "fifo_queue"

    def __init__(
        self,
        capacity: int,
        dtypes: Any,
        shapes: Any = None,
        names: Any = None,
        shared_name: str | None = None,
        name: str | None = None,
    ) -> None:
        unsupported(f"tf.{type(self).__name__}", shared_name=shared_name)
        listed = dtypes if isinstance(dtypes, list | tuple) else [dtypes]
        if shapes is None:
            shapes = [None] * len(listed)
        elif isinstance(shapes, TensorShape) or all(n is None or type(n) is int for n in shapes):
            shapes = [shapes]
        self.names = [names] if isinstance(names, str) else names
        if len(shapes) != len(listed) or len(self.names or listed) != len(listed):
            raise ValueError("Queue shapes and names must have the same length as dtypes")
        self.components = list(map(Component, listed, shapes))
        self.dtypes = [part.dtype for part in self.components]
        self.shapes = [part.shape for part in self.components]
        self.capacity = int(capacity)
        self.name = get_default_graph().unique_name(name or self.default_name).removesuffix("/")
        self.epoch_size: int | None = None  # Items in one pass, where a producer knows it.

    def _op_name(self, name: str | None, suffix: str) -> str:
        return name or f"{self.name.rpartition('/')[2]}_{suffix}"

    def _enqueue(self, vals: Any, name: str, many: bool) -> Operation:
        if isinstance(vals, Mapping) != bool(self.names):
            raise ValueError("Enqueue a dictionary if, and only if, the queue has names.")
        if self.names:
            vals = [vals[key] for key in self.names]
        listed = vals if isinstance(vals, list | tuple) else [vals]
        if len(listed) != len(self.components):
            raise ValueError(f"The queue takes {len(self.components)} tensors, not {len(listed)}.")
        tensors = list(map(convert_to_tensor, listed, self.dtypes))
        for tensor, shape in zip(tensors, self.shapes, strict=True):
            tensor.shape[int(many) :].assert_is_compatible_with(shape)
        return _ENQUEUE.op(*tensors, name=name, queue=self, many=many)

    def enqueue(self, vals: Any, name: str | None = None) -> Operation:
        return self._enqueue(vals, self._op_name(name, "enqueue"), many=False)

    def enqueue_many(self, vals: Any, name: str | None = None) -> Operation:
        return self._enqueue(vals, self._op_name(name, "EnqueueMany"), many=True)

    def _dequeue(self, name: str, *count: Any, partial: bool = False) -> Any:
        outputs = DEQUEUE.op(*count, name=name, queue=self, partial=partial).outputs
        if self.names:
            return dict(zip(self.names, outputs, strict=True))
        return outputs[0] if len(outputs) == 1 else list(outputs)

    def dequeue(self, name: str | None = None) -> Any:
        return self._dequeue(self._op_name(name, "Dequeue"))

    def dequeue_many(self, n: Any, name: str | None = None) -> Any:
        return self._dequeue(self._op_name(name, "DequeueMany"), n)

    def dequeue_up_to(self, n: Any, name: str | None = None) -> Any:
        return self._dequeue(self._op_name(name, "DequeueUpTo"), n, partial=True)

    def close(self, cancel_pending_enqueues: bool = False, name: str | None = None) -> Operation:
        name = self._op_name(name, "Close")
        return _CLOSE.op(name=name, queue=self, cancel=cancel_pending_enqueues)

    def size(self, name: str | None = None) -> Tensor:
        return _SIZE(name=self._op_name(name, "Size"), queue=self)

    def is_closed(self, name: str | None = None) -> Tensor:
        return _IS_CLOSED(name=self._op_name(name, "Is_Closed"), queue=self)

    def stack(self, values: Sequence[Any], component: Component) -> Any:
        return elements.stack(values, component.dtype)


class FIFOQueue(QueueBase):
    """Hands items out in the order in which they came."""


class PaddingFIFOQueue(QueueBase):
    """A FIFO queue whose batches are padded with zeros to their longest item."""

    default_name = "padding_fifo_queue"

    def stack(self, values: Sequence[Any], component: Component) -> Any:
        return elements.stack_padded(values, component)


class RandomShuffleQueue(QueueBase):
    """Hands items out at random, keeping `min_after_dequeue` of them until it is closed."""

    shuffles = True
    default_name = "random_shuffle_queue"

    def __init__(
        self,
        capacity: int,
        min_after_dequeue: int,
        dtypes: Any,
        shapes: Any = None,
        names: Any = None,
        seed: int | None = None,
        shared_name: str | None = None,
        name: str | None = None,
    ) -> None:
        if 0 <= capacity <= min_after_dequeue:
            raise ValueError(
                f"min_after_dequeue {min_after_dequeue} must be less than capacity {capacity}."
            )
        super().__init__(capacity, dtypes, shapes, names, shared_name, name)
        self.min_after_dequeue, self.seeds = min_after_dequeue, get_seed(seed)
