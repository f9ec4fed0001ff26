"""`tf.data.Dataset`: a recipe for a stream of elements, which an iterator starts in a session."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from stepgate.graph.base import dtypes, errors, nest
from stepgate.graph.base.namespace import missing_name, unsupported
from stepgate.graph.base.shapes import TensorShape
from stepgate.graph.data import elements, streams
from stepgate.graph.data.elements import Component, Position, Stream, components_of
from stepgate.graph.data.functions import Function, Pipeline
from stepgate.graph.data.iterator import BaseDataset, Iterator
from stepgate.graph.framework.constants import constant_value, convert_to_tensor, to_array
from stepgate.graph.framework.default_graph import get_seed
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.framework.state import generator_for

AUTOTUNE = -1


def _count(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor) and value.dtype.is_integer:
        return value
    return convert_to_tensor(value, dtypes.int64, name)


class Dataset(BaseDataset):
    """Make one with a `from_*` method or `range`, and refine it with the other methods."""

    def _then(
        self, stream: Callable[[Pipeline], Stream], *inputs: Tensor, structure: Any = None
    ) -> Dataset:
        structure = self.structure if structure is None else structure
        return Dataset(structure, [*self.inputs, *inputs], stream)

    def __getattr__(self, name: str) -> NoReturn:
        raise missing_name("tf.data.Dataset", name, dir(Dataset))

    def __iter__(self) -> NoReturn:
        raise RuntimeError(
            "A dataset cannot be looped over in a graph; use tf.data.make_one_shot_iterator."
        )

    @staticmethod
    def from_tensor_slices(tensors: Any) -> Dataset:
        converted = elements.to_tensors(tensors)
        flat = nest.flatten(converted)
        for tensor in flat:
            if tensor.shape.rank == 0:
                raise ValueError("Unbatching a tensor is only supported for rank >= 1")
            tensor.shape[:1].assert_is_compatible_with(flat[0].shape[:1])
        structure = nest.map_structure(lambda t: Component(t.dtype, t.shape[1:]), converted)
        return Dataset(structure, flat, lambda run: streams.slices([run[t] for t in flat]))

    @staticmethod
    def from_tensors(tensors: Any) -> Dataset:
        converted = elements.to_tensors(tensors)
        flat = nest.flatten(converted)
        return Dataset(
            components_of(converted),
            flat,
            lambda run: iter([([run[tensor] for tensor in flat], Position(0, 1))]),
        )

    @staticmethod
    def range(*args: Any) -> Dataset:
        if not 1 <= len(args) <= 3:
            raise ValueError("range takes stop; start and stop; or start, stop and step.")
        limits = [_count(arg, "limit") for arg in args]

        def stream(run: Pipeline) -> Stream:
            numbers = range(*(int(run[limit]) for limit in limits))
            at = Position(0, len(numbers))
            return (([np.int64(number)], at) for number in numbers)

        return Dataset(Component(dtypes.int64, ()), limits, stream)

    @staticmethod
    def from_generator(
        generator: Callable[..., Iterable[Any]],
        output_types: Any,
        output_shapes: Any = None,
        args: Sequence[Any] | None = None,
    ) -> Dataset:
        if not callable(generator):
            raise TypeError("`generator` must be callable.")
        structure = elements.describe(output_types, output_shapes)
        parts, inputs = nest.flatten(structure), [convert_to_tensor(arg) for arg in args or ()]

        def checked(value: Any, part: Component) -> Any:
            array = to_array(np.asarray(value), part.dtype)
            if not part.shape.admits(array.shape):
                raise errors.InvalidArgumentError.of(
                    f"`generator` yielded an element of shape {array.shape} where an element of "
                    f"shape {part.shape} was expected."
                )
            return array

        def stream(run: Pipeline) -> Stream:
            for item in generator(*(np.asarray(run[tensor])[()] for tensor in inputs)):
                yield list(map(checked, elements.leaves_like(structure, item), parts)), Position()

        return Dataset(structure, inputs, stream)

    @staticmethod
    def zip(datasets: Any) -> Dataset:
        flat: list[Dataset] = nest.flatten(datasets)

        def stream(run: Pipeline) -> Stream:
            for group in zip(*(dataset.stream(run) for dataset in flat), strict=False):
                shortest = min((at for _, at in group), key=lambda at: (at.repeats, at.size or 0))
                yield [value for values, _ in group for value in values], shortest

        structure = nest.map_structure(lambda dataset: dataset.structure, datasets)
        return Dataset(structure, [t for dataset in flat for t in dataset.inputs], stream)

    def concatenate(self, dataset: Dataset) -> Dataset:
        if dataset.output_types != self.output_types:
            raise TypeError(
                f"Two datasets to concatenate have different types {self.output_types} and "
                f"{dataset.output_types}"
            )

        def common(a: Component, b: Component) -> Component:
            return Component(a.dtype, a.shape.most_specific_compatible_shape(b.shape))

        def stream(run: Pipeline) -> Stream:
            both = itertools.chain(self.stream(run), dataset.stream(run))
            return ((values, Position(examples=at.examples)) for values, at in both)

        parts = map(common, self.components, dataset.components)
        return self._then(stream, *dataset.inputs, structure=nest.pack_as(self.structure, parts))

    def repeat(self, count: Any = None) -> Dataset:
        times = _count(-1 if count is None else count, "count")
        return self._then(
            lambda run: streams.repeat(lambda: self.stream(run), int(run[times])), times
        )

    def shuffle(
        self,
        buffer_size: Any,
        seed: int | None = None,
        reshuffle_each_iteration: bool | None = None,
    ) -> Dataset:
        size, seeds = _count(buffer_size, "buffer_size"), get_seed(seed)
        fixed = reshuffle_each_iteration is False
        if fixed and seeds[0] is None:
            seeds = get_seed(int(np.random.default_rng().integers(2**31)))

        def stream(run: Pipeline) -> Stream:
            rng = generator_for(seeds) if fixed else run.rng(stream, seeds)
            limit = streams.positive("buffer_size", run[size])
            return streams.shuffle(self.stream(run), limit, rng)

        return self._then(stream, size)

    def batch(self, batch_size: Any, drop_remainder: bool = False) -> Dataset:
        join = [functools.partial(elements.stack, dtype=part.dtype) for part in self.components]
        return self._batched(batch_size, drop_remainder, self.components, join)

    def padded_batch(
        self,
        batch_size: Any,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: bool = False,
    ) -> Dataset:
        shapes = elements.leaves_like(self.structure, padded_shapes)
        fills = elements.leaves_like(self.structure, padding_values)
        parts, join = [], []
        for part, shape, fill in zip(self.components, shapes, fills, strict=True):
            sizes = part.shape if shape is None else [None if n == -1 else n for n in shape]
            parts.append(Component(part.dtype, sizes))
            if fill is not None:
                fill = constant_value(convert_to_tensor(fill, part.dtype))[()]
            join.append(functools.partial(elements.stack_padded, component=parts[-1], fill=fill))
        return self._batched(batch_size, drop_remainder, parts, join)

    def _batched(
        self, batch_size: Any, drop: bool, parts: Sequence[Component], join: Sequence[Any]
    ) -> Dataset:
        size = _count(batch_size, "batch_size")
        first = int(size.constant) if drop and size.constant is not None else None
        batched = [Component(p.dtype, TensorShape([first]).concatenate(p.shape)) for p in parts]

        def stream(run: Pipeline) -> Stream:
            count = streams.positive("Batch size", run[size])
            batches = streams.batch(self.stream(run), count, drop, join)
            return streams.resized(batches, lambda n, each: n - n % each) if drop else batches

        return self._then(stream, size, structure=nest.pack_as(self.structure, batched))

    def unbatch(self) -> Dataset:
        structure = nest.map_structure(lambda c: Component(c.dtype, c.shape[1:]), self.structure)
        return self._then(lambda run: streams.unbatch(self.stream(run)), structure=structure)

    def take(self, count: Any) -> Dataset:
        limit = _count(count, "count")

        def stream(run: Pipeline) -> Stream:
            if (kept := int(run[limit])) < 0:
                return self.stream(run)
            taken = itertools.islice(self.stream(run), kept)
            return streams.resized(taken, lambda size, each: min(size, kept * each))

        return self._then(stream, limit)

    def skip(self, count: Any) -> Dataset:
        limit = _count(count, "count")

        def stream(run: Pipeline) -> Stream:
            if (skipped := int(run[limit])) < 0:
                return iter(())
            rest = itertools.islice(self.stream(run), skipped, None)
            return streams.resized(rest, lambda size, each: max(each, size - skipped * each))

        return self._then(stream, limit)

    def shard(self, num_shards: int, index: int) -> Dataset:
        if not 0 <= index < num_shards:
            raise ValueError(f"index must be from 0 to {num_shards - 1}, but is {index}.")

        def stream(run: Pipeline) -> Stream:
            for values, at in itertools.islice(self.stream(run), index, None, num_shards):
                single = at.size is not None and at.examples == 1
                size = len(range(index, at.size or 0, num_shards)) if single else None
                yield values, at._replace(size=size)

        return self._then(stream)

    def map(
        self,
        map_func: Callable[..., Any],
        num_parallel_calls: Any = None,
        deterministic: bool | None = None,
    ) -> Dataset:
        function = Function(map_func, self.structure, "map")

        def stream(run: Pipeline) -> Stream:
            call = function.bind(run)
            return ((call(values), at) for values, at in self.stream(run))

        return self._then(stream, *function.captured, structure=function.structure)

    def filter(self, predicate: Callable[..., Any]) -> Dataset:
        function = Function(predicate, self.structure, "filter")
        result, *others = function.outputs
        if others or not result.dtype.is_bool or result.shape.rank not in (0, None):
            raise ValueError("`predicate` must return a scalar boolean tensor.")

        def stream(run: Pipeline) -> Stream:
            call = function.bind(run)
            return streams.unsized(item for item in self.stream(run) if call(item[0])[0])

        return self._then(stream, *function.captured)

    def flat_map(self, map_func: Callable[..., Dataset]) -> Dataset:
        function = Function(map_func, self.structure, "flat_map")
        if not hasattr(function, "dataset"):
            raise TypeError("`map_func` must return a `Dataset` object.")

        def stream(run: Pipeline) -> Stream:
            call = function.bind(run)
            for values, outer in self.stream(run):
                inner = run.given(dict(zip(function.outputs, call(values), strict=True)))
                for found, at in function.dataset.stream(inner):
                    yield found, outer._replace(size=None, examples=at.examples)

        return self._then(stream, *function.captured, structure=function.dataset.structure)

    def cache(self, filename: str = "") -> Dataset:
        unsupported("Dataset.cache", filename=filename or None)

        def stream(run: Pipeline) -> Stream:
            if stream not in run.caches:
                seen = []
                for element in self.stream(run):
                    seen.append(element)
                    yield element
                run.caches[stream] = seen
            else:
                yield from run.caches[stream]

        return self._then(stream)

    def prefetch(self, buffer_size: Any) -> Dataset:
        """Accept a threading hint: elements are made when they are asked for."""
        return self

    def apply(self, transformation_func: Callable[[Dataset], Dataset]) -> Dataset:
        return transformation_func(self)

    def make_one_shot_iterator(self) -> Iterator:
        return Iterator.one_shot(self)

    def make_initializable_iterator(self, shared_name: str | None = None) -> Iterator:
        iterator = Iterator.from_structure(self.output_types, self.output_shapes, shared_name)
        iterator.initializer = iterator.make_initializer(self)
        return iterator
