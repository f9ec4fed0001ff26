"""Sessions: where a graph's ops run and its variables have values."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import Self

from stepgate.graph.base import dtypes, nest
from stepgate.graph.base.errors import InvalidArgumentError
from stepgate.graph.base.namespace import unsupported
from stepgate.graph.framework.constants import as_bytes_array
from stepgate.graph.framework.default_graph import default_session, get_default_graph
from stepgate.graph.framework.graph import Graph, IndexedSlices, Operand, Operation, Tensor
from stepgate.graph.framework.sparse_tensor import SparseTensor, SparseTensorValue
from stepgate.graph.framework.state import THIS_RUN, SessionState
from stepgate.graph.runtime.config import ConfigProto, RunOptions
from stepgate.graph.runtime.executor import PlanRun
from stepgate.graph.runtime.observer import FOR_NEW_SESSIONS, OVERRIDE, Observer
from stepgate.graph.runtime.plan import ExecutionPlan
from stepgate.graph.runtime.schedule import schedule
from stepgate.graph.variables import state_ops
from stepgate_common.job_clock import JOB_CLOCK

MAX_PLANS = 256
"""How many signatures a session remembers; the oldest is planned again if it returns."""


class IndexedSlicesValue(NamedTuple):
    """A fetched IndexedSlices."""

    values: Any
    indices: Any
    dense_shape: Any


class _Signature(NamedTuple):
    plan: ExecutionPlan
    readers: list[Callable[[PlanRun], Any]]  # One for each leaf of the fetches.


def _feed_value(tensor: Tensor, value: Any) -> Any:
    array = value
    if type(value) is not np.ndarray or value.dtype != tensor.dtype.np or value.dtype == object:
        if isinstance(value, Operand):
            raise TypeError(
                f"The value of a feed cannot be a tf.Tensor object, but {tensor.name} was fed "
                f"{value!r}. Feed Python scalars, strings, lists or numpy arrays."
            )
        if tensor.dtype is dtypes.string:
            array = as_bytes_array(value)
        else:
            array = np.asarray(value, tensor.dtype.np)
    if not tensor.shape.admits(array.shape):
        raise ValueError(
            f"Cannot feed value of shape {array.shape} for Tensor {tensor.name}, "
            f"which has shape {tensor.shape}"
        )
    return array


def _flat_feeds(feed_dict: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the feeds with each nested key, such as an RNN's state tuple, taken apart."""
    flat = {}
    for key, value in feed_dict.items():
        if isinstance(key, tuple):
            if len(key) != len(value):
                raise ValueError(f"Cannot feed {len(value)} values to {len(key)} tensors: {key}")
            flat.update(_flat_feeds(dict(zip(key, value, strict=True))))
        elif isinstance(key, IndexedSlices):
            flat.update(zip((key.values, key.indices, key.dense_shape), value, strict=True))
            flat.pop(None, None)
        elif isinstance(key, SparseTensor):
            flat.update(zip((key.indices, key.values, key.dense_shape), value, strict=True))
        else:
            flat[key] = value
    return flat


def callable_for(session: Any, fetches: Any, feeds: Sequence[Any] | None) -> Callable[..., Any]:
    """Return a function that runs `fetches`, with one argument for each of `feeds`."""
    return lambda *values: session.run(fetches, dict(zip(feeds or (), values, strict=True)))


class Session:
    """Runs parts of one graph. Threads may share it."""

    def __init__(
        self, target: str = "", graph: Graph | None = None, config: ConfigProto | None = None
    ) -> None:
        if not isinstance(target, str | bytes | None):
            raise TypeError("`target` must be a string. Did you mean tf.Session(graph=...)?")
        unsupported("tf.Session (it runs in this process alone)", target=target or None)
        if not isinstance(graph, Graph | None):
            raise TypeError(f"`graph` must be a tf.Graph, but got {type(graph).__name__}.")
        if not isinstance(config, ConfigProto | None):
            raise TypeError(f"`config` must be a tf.ConfigProto, but got {type(config).__name__}.")
        self.graph = get_default_graph() if graph is None else graph
        self.sess_str = ""
        self.state = SessionState(self.graph)
        self._observer = next(filter(None, (f() for f in FOR_NEW_SESSIONS)), None)
        self._timeout_ms = config.operation_timeout_in_ms if config else 0
        self._signatures: dict[Any, _Signature] = {}
        self._closed = False
        self._defaults = ExitStack()

    @property
    def graph_def(self) -> Any:
        return self.graph.as_graph_def()

    def set_observer(self, observer: Observer | None) -> None:
        """Give its runs to `observer` from now on."""
        self._observer = observer

    def run(
        self,
        fetches: Any,
        feed_dict: Mapping[Any, Any] | None = None,
        options: RunOptions | None = None,
        run_metadata: Any = None,
    ) -> Any:
        """Run what the fetches need, and return their values in the same structure."""
        if self._closed:
            raise RuntimeError("Attempted to use a closed Session.")
        if options is not None:
            unsupported("tf.RunOptions", trace_level=options.trace_level or None)
        override = OVERRIDE.stack
        observer = override[-1] if override else self._observer
        nested = not isinstance(fetches, Operand | Operation)
        leaves = nest.flatten(fetches) if nested else (fetches,)
        feeds = _flat_feeds(feed_dict) if feed_dict else {}
        plan, readers = self._signature(tuple(leaves), tuple(feeds), observer is not None)
        timeout_ms = (options and options.timeout_in_ms) or self._timeout_ms
        with np.errstate(all="ignore"):
            run = PlanRun(
                plan, self.state, list(map(_feed_value, plan.schedule.feeds, feeds.values()))
            )
            # A kernel may itself call `run`, as an input function that reads a variable does.
            outer = THIS_RUN.deadline, THIS_RUN.undo
            THIS_RUN.deadline = JOB_CLOCK.now() + timeout_ms / 1000 if timeout_ms else None
            try:
                if observer is None:
                    run.compute()
                    run.update()
                else:
                    observer.observe(run, fetches, feed_dict)
            finally:
                THIS_RUN.deadline, THIS_RUN.undo = outer
        results = [read(run) for read in readers]
        return nest.pack_as(fetches, results) if nested else results[0]

    def _signature(self, leaves: tuple[Any, ...], feeds: tuple[Any, ...], watched: bool) -> Any:
        key = leaves, feeds, watched
        try:
            return self._signatures[key]
        except (KeyError, TypeError):  # What cannot be hashed gets its own error below.
            pass
        fed = [self._fed_tensor(feed) for feed in feeds]
        wanted: list[Tensor | Operation] = []
        readers = [self._reader(leaf, wanted, fed) for leaf in leaves]
        signature = _Signature(ExecutionPlan(self.state, schedule(wanted, fed, watched)), readers)
        if len(self._signatures) >= MAX_PLANS:
            self._signatures = dict(list(self._signatures.items())[MAX_PLANS // 2 :])
        self._signatures[key] = signature
        return signature

    def _fed_tensor(self, key: Any) -> Tensor:
        try:
            element = self.graph.as_graph_element(key)
        except (KeyError, TypeError, ValueError) as error:
            raise TypeError(f"Cannot interpret feed_dict key as Tensor: {error.args[0]}") from None
        if not isinstance(element, Tensor):
            raise TypeError(f"Cannot interpret feed_dict key as Tensor: {element.name} is an op.")
        return element

    def _reader(
        self, fetch: Any, wanted: list[Tensor | Operation], fed: Sequence[Tensor]
    ) -> Callable[[PlanRun], Any]:
        """Add a fetch to `wanted`, and return what reads its result from a finished run."""
        if isinstance(fetch, SparseTensor):
            pieces = (fetch.indices, fetch.values, fetch.dense_shape)
            reads = [self._reader(piece, wanted, fed) for piece in pieces]
            return lambda run: SparseTensorValue(*(read(run) for read in reads))
        if isinstance(fetch, IndexedSlices):
            parts = (fetch.values, fetch.indices, fetch.dense_shape)
            readers = [None if part is None else self._reader(part, wanted, fed) for part in parts]
            return lambda run: IndexedSlicesValue(*(read and read(run) for read in readers))
        try:
            element = self.graph.as_graph_element(fetch)
        except TypeError:
            raise TypeError(
                f"Argument `fetch` = {fetch!r} has invalid type '{type(fetch).__name__}': "
                "it must be a tensor, a variable, an op or the name of one."
            ) from None
        except (KeyError, ValueError) as error:
            raise ValueError(
                f"Argument `fetch` = {fetch} cannot be interpreted as a Tensor. ({error.args[0]})"
            ) from None
        wanted.append(element)
        if isinstance(element, Operation):
            return lambda run: None
        is_variable = element.op.op_def is state_ops.VARIABLE and element not in fed
        cell = self.state.cell(element.op) if is_variable else None
        dtype = object if element.dtype is dtypes.string else None

        def read(run: PlanRun) -> Any:
            value = run.values[run.plan.slots[element]] if cell is None else cell.value
            if value is None:
                message = f"{element.name} does not have value: its branch was not taken."
                raise InvalidArgumentError(None, element.op, message)
            if isinstance(value, np.number) or element.dtype is dtypes.variant:
                return value
            # A copy, because the value may be a variable's, a constant's or a feed's own array.
            array = np.array(value, dtype)
            return array if array.ndim else array[()]

        return read

    def make_callable(
        self, fetches: Any, feed_list: Sequence[Any] | None = None
    ) -> Callable[..., Any]:
        return callable_for(self, fetches, feed_list)

    def as_default(self) -> AbstractContextManager[Any]:
        return default_session(self)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.state.close()

    def __enter__(self) -> Self:
        self._defaults.enter_context(self.graph.as_default())
        self._defaults.enter_context(self.as_default())
        return self

    def __exit__(self, *exception: object) -> None:
        self._defaults.close()
        self.close()


class InteractiveSession(Session):
    """A session that is the default from its creation until it is closed."""

    def __init__(
        self, target: str = "", graph: Graph | None = None, config: ConfigProto | None = None
    ) -> None:
        super().__init__(target, graph, config)
        if graph is not None:
            self._defaults.enter_context(graph.as_default())
        self._defaults.enter_context(self.as_default())

    def close(self) -> None:
        self._defaults.close()
        super().close()
