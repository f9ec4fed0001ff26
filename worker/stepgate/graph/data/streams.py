"""The generators behind datasets. Each keeps its elements' positions true."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from stepgate.graph.base.errors import InvalidArgumentError
from stepgate.graph.data.elements import Element, Position, Stream, rows


def positive(name: str, value: Any) -> int:
    if value <= 0:
        raise InvalidArgumentError.of(f"{name} must be greater than zero, but is {value}.")
    return int(value)


def slices(arrays: Sequence[Any]) -> Stream:
    lengths = {len(array) for array in arrays}
    if len(lengths) != 1:
        raise InvalidArgumentError.of(
            f"All components must have the same size in the 0th dimension, not {sorted(lengths)}."
        )
    return zip(zip(*map(rows, arrays), strict=True), itertools.repeat(Position(0, lengths.pop())))


def unsized(stream: Iterable[Element]) -> Stream:
    return ((values, at._replace(size=None)) for values, at in stream)


def resized(stream: Iterable[Element], size: Callable[[int, int], int]) -> Stream:
    """Give elements the size `size(old size, examples per element)`, unless they repeat."""
    new_size = None
    for values, at in stream:
        if at.size is None or at.repeats:
            yield values, at
        else:
            new_size = new_size or size(at.size, at.examples)
            yield values, at._replace(size=new_size)


def repeat(start: Callable[[], Stream], count: int) -> Stream:
    passes, counted = 0, None
    for _ in itertools.count() if count < 0 else range(count):
        examples, last, moved = 0, None, Position()
        for values, at in start():
            if at is not last:
                last, moved = at, Position(passes + at.epoch, at.size or counted, at.examples, True)
            examples += at.examples
            yield values, moved
        if last is None:
            return
        passes += last.epoch + 1
        counted = examples // (last.epoch + 1)


def shuffle(stream: Stream, buffer_size: int, rng: np.random.Generator) -> Stream:
    buffer = list(itertools.islice(stream, buffer_size))
    # Epochs are handed out in their first order, so that they never go backwards.
    epochs = collections.deque(at.epoch for _, at in buffer)
    while buffer:
        for fraction in rng.random(min(len(buffer), 1024)).tolist():
            index = int(fraction * len(buffer))
            (values, at), epoch = buffer[index], epochs.popleft()
            yield values, at if at.epoch == epoch else at._replace(epoch=epoch)
            if (following := next(stream, None)) is None:
                buffer[index] = buffer[-1]
                buffer.pop()
            else:
                buffer[index] = following
                epochs.append(following[1].epoch)


def batch(
    stream: Stream, size: int, drop_remainder: bool, join: Sequence[Callable[[Any], Any]]
) -> Stream:
    """Group elements; `join` has the function that stacks each component."""
    while (group := list(itertools.islice(stream, size))) and (
        len(group) == size or not drop_remainder
    ):
        columns = zip(*(values for values, _ in group), strict=True)
        at = group[0][1]._replace(examples=sum(at.examples for _, at in group))
        yield [stack(column) for stack, column in zip(join, columns, strict=True)], at


def unbatch(stream: Stream) -> Stream:
    for values, at in stream:
        count = len(values[0])
        size = at.size if count == at.examples else None
        for row, _ in slices(values):
            yield row, at._replace(size=size, examples=1)


def array_batches(
    arrays: Sequence[Any], size: int, epochs: int | None, rng: np.random.Generator | None
) -> Stream:
    """Yield batches that run on across epochs, each epoch in a new order if there is an `rng`."""
    count = len(arrays[0])

    def orders() -> Iterator[Any]:
        for _ in itertools.count() if epochs is None else range(epochs):
            yield rng.permutation(count) if rng else np.arange(count)

    passes, pending, taken = orders(), np.empty(0, int), 0
    while count:
        while len(pending) < size and (order := next(passes, None)) is not None:
            pending = np.concatenate([pending, order])
        chosen, pending = pending[:size], pending[size:]
        if not len(chosen):
            return
        yield [a[chosen] for a in arrays], Position(taken // count, count, len(chosen), True)
        taken += len(chosen)
