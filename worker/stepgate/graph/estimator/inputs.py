"""Input functions over arrays and data frames. They know their size, and so their epochs."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stepgate.graph.base import nest
from stepgate.graph.data import streams
from stepgate.graph.data.dataset import Dataset
from stepgate.graph.data.elements import Component, Stream, map_leaves
from stepgate.graph.data.functions import Pipeline
from stepgate.graph.framework.constants import as_bytes_array
from stepgate.graph.framework.default_graph import get_seed, name_scope

InputFn = Callable[..., Any]
DEFAULT_BATCH_SIZE = 128


def _array(value: Any) -> Any:
    array = np.asarray(value)
    if array.ndim == 0:
        raise TypeError(f"An input must be an array with one row per example, not {value!r}.")
    if array.dtype.kind not in "OSUT":
        return array
    try:
        return as_bytes_array(array)
    except TypeError as error:
        raise TypeError(
            f"An input mixes text with other values. {error} Fill or drop missing values first."
        ) from None


def _batches(x: Any, y: Any, batch_size: int | None, num_epochs: int | None, shuffle: bool) -> Any:
    """Return a batch of features, with a batch of labels unless `y` is None."""
    for name, value in (("x", x), ("y", y)):
        if isinstance(value, Mapping) and not value:
            raise ValueError(f"{name} cannot be empty")
    structure = map_leaves(_array, x if y is None else (x, y))
    arrays = nest.flatten(structure)
    if len({len(array) for array in arrays}) != 1:
        raise ValueError(
            "Length of tensors in x and y is mismatched. All elements in x and y must have the "
            f"same length. Shapes: {nest.map_structure(np.shape, structure)}"
        )
    if batch_size is not None and batch_size <= 0:
        raise ValueError(f"batch_size must be positive, but is {batch_size}.")
    seeds = get_seed(None)

    def stream(run: Pipeline) -> Stream:
        rng = run.rng(stream, seeds) if shuffle else None
        return streams.array_batches(arrays, batch_size or len(arrays[0]), num_epochs, rng)

    parts = nest.map_structure(lambda a: Component(a.dtype, [None, *a.shape[1:]]), structure)
    with name_scope("input"):
        return Dataset(parts, [], stream).make_one_shot_iterator().get_next()


def arrays_input_fn(
    x: Any, y: Any, batch_size: int | None, num_epochs: int | None, shuffle: bool | None
) -> InputFn:
    """Return the input function for arrays or dicts of them; no `batch_size` means all rows."""
    if not isinstance(shuffle, bool):
        raise ValueError(
            "shuffle must be provided and explicitly set as boolean (it is recommended to set it "
            f"as True for training); got {shuffle}"
        )
    return functools.partial(_batches, x, y, batch_size, num_epochs, shuffle)


def numpy_input_fn(
    x: Any,
    y: Any = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    num_epochs: int | None = 1,
    shuffle: bool | None = None,
    queue_capacity: int = 1000,
    num_threads: int = 1,
) -> InputFn:
    """Return an input function whose batches run on across epochs; None epochs is for ever."""
    if not isinstance(x, np.ndarray | dict):
        raise TypeError(f"x must be a dict or array; got {type(x).__name__}")
    return arrays_input_fn(x, y, batch_size, num_epochs, shuffle)


def _columns(frame: Any) -> dict[str, Any]:
    return {name: np.array(frame[name]) for name in frame.columns}


def pandas_input_fn(
    x: Any,
    y: Any = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    num_epochs: int | None = 1,
    shuffle: bool | None = None,
    queue_capacity: int = 1000,
    num_threads: int = 1,
    target_column: str = "target",
) -> InputFn:
    """As `numpy_input_fn`, with a feature for each column of the frame `x`."""
    if not hasattr(x, "columns"):
        raise TypeError(f"x must be a pandas DataFrame; got {type(x).__name__}")
    if y is not None:
        if target_column in x:
            raise ValueError(
                f"Cannot use name {target_column} for target column: DataFrame already has a "
                "column with that name. Pass another `target_column`."
            )
        if not np.array_equal(x.index, y.index):
            raise ValueError("Index for x and y are mismatched.")
        y = _columns(y) if hasattr(y, "columns") else np.array(y)
    return arrays_input_fn(_columns(x), y, batch_size, num_epochs, shuffle)


def shuffled_by_default(make: Callable[..., InputFn]) -> Callable[..., InputFn]:
    """Return tf.contrib.learn.io's form of an input function maker."""

    def make_input_fn(
        x: Any,
        y: Any = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        num_epochs: int | None = 1,
        shuffle: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> InputFn:
        return make(x, y, batch_size, num_epochs, shuffle, *args, **kwargs)

    return make_input_fn
