"""Iterators: the ops through which a session reads a dataset."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from stepgate.graph.base import dtypes, errors, nest
from stepgate.graph.base.namespace import unsupported
from stepgate.graph.data.elements import Component, Stream, describe
from stepgate.graph.data.functions import Pipeline
from stepgate.graph.data.lineage import ancestors
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.constants import as_bytes_array
from stepgate.graph.framework.graph import Operation, Tensor
from stepgate.graph.framework.state import InputProgress, OpContext
from stepgate.graph.registry import defop


class Structured:
    """Something whose elements have a known structure."""

    def __init__(self, structure: Any) -> None:
        self.structure = structure
        self.components: list[Component] = nest.flatten(structure)
        self.output_types = nest.map_structure(lambda part: part.dtype, structure)
        self.output_shapes = nest.map_structure(lambda part: part.shape, structure)


class BaseDataset(Structured):
    """What an iterator reads: a stream, and the tensors that it is made from."""

    def __init__(
        self, structure: Any, inputs: Iterable[Tensor], stream: Callable[[Pipeline], Stream]
    ) -> None:
        super().__init__(structure)
        self.inputs = list(dict.fromkeys(inputs))
        self.stream = stream


class _Cursor:
    """Where one iterator stands in one session."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.stream: Stream | None = None
        self.dataset: BaseDataset | None = None
        # Starting a dataset again begins its next epoch.
        self.first_epoch = 0
        self.next_epochs: dict[BaseDataset | None, int] = {}

    def start(self, dataset: BaseDataset, pipeline: Pipeline) -> None:
        self.dataset, self.first_epoch = dataset, self.next_epochs.get(dataset, 0)
        self.stream = dataset.stream(pipeline)


def _initialize(ctx: OpContext, *values: Any, iterator: Iterator, dataset: BaseDataset) -> None:
    # A fed array may be the caller's own buffer, which it is free to reuse.
    kept = {
        tensor: value if value is tensor.constant else np.array(value)
        for tensor, value in zip(dataset.inputs, values, strict=True)
    }
    cursor = ctx.state.resource(iterator, _Cursor)
    with cursor.lock:
        cursor.start(dataset, Pipeline(ctx.state, kept))


def _next(ctx: OpContext, *handle: Any, iterator: Iterator) -> list[Any]:
    if handle:
        iterator = ctx.state.resource(Iterator, dict[bytes, Iterator])[np.asarray(handle[0]).item()]
    cursor = ctx.state.resource(iterator, _Cursor)
    with cursor.lock:
        if cursor.stream is None and iterator.dataset is not None:
            cursor.start(iterator.dataset, Pipeline(ctx.state, {}))
        if cursor.stream is None:
            raise errors.FailedPreconditionError.of(
                "GetNext() failed because the iterator has not been initialized. "
                "Run its initializer first."
            )
        try:
            element = next(cursor.stream, None)
        except Exception as error:
            # A generator that has raised is finished, which must not pass for the end of the data.
            cursor.stream = _Failed(error)
            raise
        if element is None:
            raise errors.OutOfRangeError.of("End of sequence")
        values, at = element
        epoch = cursor.first_epoch + at.epoch
        cursor.next_epochs[cursor.dataset] = epoch + 1
    ctx.report(InputProgress(epoch, at.size, at.examples))
    return list(values)


class _Failed:
    """A stream that raises its failure again, until the iterator is initialized anew."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __iter__(self) -> _Failed:
        return self

    def __next__(self) -> Any:
        raise self._error


def _handle(ctx: OpContext, *, iterator: Iterator) -> Any:
    name = ctx.op.name.encode()
    ctx.state.resource(Iterator, dict[bytes, Iterator])[name] = iterator
    return as_bytes_array(name)


_MAKE = defop("MakeIterator", kernel=_initialize, infer=lambda *a, **k: [], stateful=True)
_GET_NEXT = defop(
    "IteratorGetNext",
    kernel=_next,
    infer=lambda *handle, iterator: [(part.dtype, part.shape) for part in iterator.components],
    grad=NO_GRADIENT,
    source=True,
)
_TO_HANDLE = defop(
    "IteratorToStringHandle",
    kernel=_handle,
    infer=lambda *, iterator: (dtypes.string, ()),
    stateful=True,
)


class Iterator(Structured):
    """A place in a dataset. Each session has its own."""

    initializer: Operation

    def __init__(
        self, structure: Any, dataset: BaseDataset | None = None, handle: Any = None
    ) -> None:
        super().__init__(structure)
        self.dataset = dataset
        self._handle = () if handle is None else (handle,)

    @staticmethod
    def one_shot(dataset: BaseDataset) -> Iterator:
        """Return an iterator that starts itself when it is first read."""
        for op in ancestors(dataset.inputs):
            if op.type in ("Placeholder", "VariableV2"):
                raise ValueError(
                    f"A one-shot iterator cannot depend on {op.name}, which has no value yet. "
                    "Use tf.data.make_initializable_iterator."
                )
        return Iterator(dataset.structure, dataset)

    @staticmethod
    def from_structure(
        output_types: Any, output_shapes: Any = None, shared_name: str | None = None
    ) -> Iterator:
        """Return an iterator that `make_initializer` can point at any dataset of this form."""
        unsupported("tf.data.Iterator", shared_name=shared_name or None)
        return Iterator(describe(output_types, output_shapes))

    @staticmethod
    def from_string_handle(
        string_handle: Any, output_types: Any, output_shapes: Any = None
    ) -> Iterator:
        """Return an iterator that reads from whichever one's handle is fed."""
        return Iterator(describe(output_types, output_shapes), handle=string_handle)

    def string_handle(self, name: str | None = None) -> Tensor:
        return _TO_HANDLE(name=name, iterator=self)

    def make_initializer(self, dataset: BaseDataset, name: str | None = None) -> Operation:
        if dataset.output_types != self.output_types:
            raise TypeError(
                f"Expected output types {self.output_types} but got dataset with output types "
                f"{dataset.output_types}."
            )
        for own, given in zip(self.components, dataset.components, strict=True):
            if not own.shape.is_compatible_with(given.shape):
                raise TypeError(f"Expected output shapes like {own.shape} but got {given.shape}.")
        return _MAKE.op(*dataset.inputs, name=name, iterator=self, dataset=dataset)

    def get_next(self, name: str | None = None) -> Any:
        """Return the next element's tensors. A run past the last raises OutOfRangeError."""
        op = _GET_NEXT.op(*self._handle, name=name, iterator=self)
        return nest.pack_as(self.structure, op.outputs)
