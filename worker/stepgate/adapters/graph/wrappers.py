"""tfdbg's wrappers and hooks. Each one hands a session's runs to an agent."""

import re
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

from typing_extensions import Self

from stepgate._connection import connected_agent
from stepgate.adapters.graph.observer import GraphObserver, OpTest
from stepgate.agent.agent import Agent
from stepgate.agent.log import warn
from stepgate.agent.registry import agent_for
from stepgate.graph.framework.default_graph import default_session
from stepgate.graph.framework.graph import Operation
from stepgate.graph.runtime.executor import PlanRun
from stepgate.graph.runtime.observer import OVERRIDE, Observer
from stepgate.graph.runtime.session import callable_for
from stepgate_common.frame import Array, Node, Output
from stepgate_common.inspection.datum import Datum
from stepgate_common.tensors.stats import has_non_finite

Addresses = str | int | Sequence[str | int]
WatchFn = Callable[[Any, Any], Any]
_FRAMEWORK = "graph"


@dataclass
class WatchOptions:
    """Limits the ops that breakpoints, watches and filters see. Patterns match from the start."""

    debug_ops: Any = None
    node_name_regex_allowlist: str | None = None
    op_type_regex_allowlist: str | None = None
    tensor_dtype_regex_allowlist: str | None = None
    tolerate_debug_op_creation_failures: bool = False

    def __post_init__(self) -> None:
        self.debug_ops = self.debug_ops or ["DebugIdentity"]
        self._names, self._types, self._dtypes = (
            re.compile(pattern or "")
            for pattern in (
                self.node_name_regex_allowlist,
                self.op_type_regex_allowlist,
                self.tensor_dtype_regex_allowlist,
            )
        )

    def _allows(self, op: Operation) -> bool:
        dtypes = [tensor.dtype.name for tensor in op.outputs] or [""]
        named = self._names.match(op.name) and self._types.match(op.type)
        return bool(named and any(map(self._dtypes.match, dtypes)))


def has_inf_or_nan(datum: Any, tensor: Any) -> bool:
    """The filter that passes a tensor with a NaN or an Inf. Ints and strings never pass."""
    return tensor is not None and bool(has_non_finite(tensor))


class _OnThreads:
    """Observes only the runs of threads with a matching name."""

    def __init__(self, observer: Observer, pattern: str) -> None:
        self._observer, self._names = observer, re.compile(pattern)

    def observe(self, run: PlanRun, fetches: Any, feed_dict: Any) -> None:
        if self._names.match(threading.current_thread().name):
            self._observer.observe(run, fetches, feed_dict)
        else:
            run.compute()
            run.update()


def on_threads(observer: Observer, thread_name_filter: str | None) -> Observer:
    return _OnThreads(observer, thread_name_filter) if thread_name_filter else observer


def op_chooser(watch_fn: WatchFn | None) -> Callable[[Any, Any], OpTest] | None:
    if watch_fn is None:
        return None
    if not callable(watch_fn):
        raise TypeError(
            "watch_fn must be a function of (fetches, feeds) that returns WatchOptions."
        )

    def choose(fetches: Any, feed_dict: Any) -> OpTest:
        options = watch_fn(fetches, feed_dict)
        if isinstance(options, tuple):  # tfdbg's older form of the same answer.
            options = WatchOptions(*options)
        return WatchOptions()._allows if options is None else options._allows

    return choose


def _local_agent(ui_type: str, dump_root: Any, config_file_path: Any) -> Agent:
    if str(ui_type).lower() not in ("readline", "curses"):
        raise ValueError(f"ui_type must be 'readline' or 'curses', not {ui_type!r}.")
    if dump_root or config_file_path:
        warn("dump_root and config_file_path are not used: the console writes no tensor to disk.")
    # Under `stepgate run` a console already has the terminal.
    agent = connected_agent(_FRAMEWORK)
    if agent is None:
        from stepgate.agent.local import start_console

        agent = agent_for(start_console(), _FRAMEWORK)
    return agent


class _Debugging:
    """What wrappers and hooks share: an observer, and the filters of its agent."""

    _observer: Observer
    _agent: Agent

    def _report_to(
        self,
        agent: Agent,
        thread_name_filter: str | None,
        watch_fn: WatchFn | None = None,
        with_stacks: bool = True,
    ) -> None:
        self._agent = agent
        observer = GraphObserver(agent, with_stacks, op_chooser(watch_fn))
        self._observer = on_threads(observer, thread_name_filter)

    def add_tensor_filter(self, filter_name: str, tensor_filter: Callable[..., Any]) -> None:
        """Offer `tensor_filter(datum, tensor) -> bool` to `run -f` and `lt -f`."""
        if not isinstance(filter_name, str) or not filter_name:
            raise TypeError(
                f"A filter's name must be a string with text in it, not {filter_name!r}."
            )
        if not callable(tensor_filter):
            raise TypeError(f"The filter {filter_name} must be a function of (datum, tensor).")

        def test(node: Node, output: Output, value: Array) -> bool:
            slot = int(output.name.rpartition(":")[2])
            return bool(tensor_filter(Datum(node.name, slot, value.nbytes, lambda: value), value))

        self._agent.filters[filter_name] = test


class DebugWrapperSession(_Debugging):
    """A session whose runs go to `_observer`. It forwards whatever it does not define."""

    def __init__(self, sess: Any) -> None:
        if not hasattr(sess, "state") or not hasattr(sess, "run"):
            raise TypeError(
                f"Expected a session of `stepgate.tf`, but got {type(sess).__name__}. With "
                "TensorFlow's own sessions, use TensorFlow's own tf_debug wrappers."
            )
        self._sess = sess
        self._entered = ExitStack()

    @property
    def session(self) -> Any:
        return self._sess

    def run(
        self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        stack = OVERRIDE.stack
        # A thread that hides its runs, as a queue runner does, hides them from wrappers too.
        stack.append(stack[-1] if stack else self._observer)
        try:
            return self._sess.run(fetches, feed_dict, options, run_metadata)
        finally:
            stack.pop()

    def make_callable(
        self, fetches: Any, feed_list: Sequence[Any] | None = None
    ) -> Callable[..., Any]:
        return callable_for(self, fetches, feed_list)

    def as_default(self) -> AbstractContextManager[Any]:
        return default_session(self)

    def __enter__(self) -> Self:
        self._entered.enter_context(self._sess)
        self._entered.enter_context(self.as_default())
        return self

    def __exit__(self, *exception: Any) -> bool | None:
        return self._entered.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        if name == "_sess":  # Not set yet, as while being copied.
            raise AttributeError(name)
        return getattr(self._sess, name)


class DebugHook(_Debugging):
    """A SessionRunHook that gives its session's runs to `_observer`."""

    def begin(self) -> None:
        """Nothing is added to the graph."""

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.set_observer(self._observer)

    def before_run(self, run_context: Any) -> None:
        """Nothing more is fetched."""

    def after_run(self, run_context: Any, run_values: Any) -> None:
        """The observer has seen the run already."""

    def end(self, session: Any) -> None:
        """The agent outlives the session, for the next one."""


class TensorBoardDebugWrapperSession(DebugWrapperSession):
    """Debugs a session at a Stepgate server."""

    def __init__(
        self,
        sess: Any,
        grpc_debug_server_addresses: Addresses,
        thread_name_filter: str | None = None,
        send_traceback_and_source_code: bool = True,
    ) -> None:
        super().__init__(sess)
        agent = agent_for(grpc_debug_server_addresses, _FRAMEWORK)
        self._report_to(agent, thread_name_filter, with_stacks=send_traceback_and_source_code)


class GrpcDebugWrapperSession(DebugWrapperSession):
    """Debugs a session at a Stepgate server, watching the ops that `watch_fn` allows."""

    def __init__(
        self,
        sess: Any,
        grpc_debug_server_addresses: Addresses,
        watch_fn: WatchFn | None = None,
        thread_name_filter: str | None = None,
    ) -> None:
        super().__init__(sess)
        agent = agent_for(grpc_debug_server_addresses, _FRAMEWORK)
        self._report_to(agent, thread_name_filter, watch_fn)


class LocalCLIDebugWrapperSession(DebugWrapperSession):
    """Debugs a session with a console in the script's own terminal."""

    def __init__(
        self,
        sess: Any,
        dump_root: str | None = None,
        ui_type: str = "readline",
        thread_name_filter: str | None = None,
        config_file_path: Any = False,
    ) -> None:
        super().__init__(sess)
        self._report_to(_local_agent(ui_type, dump_root, config_file_path), thread_name_filter)


class TensorBoardDebugHook(DebugHook):
    """Debugs a monitored session or an estimator at a Stepgate server."""

    def __init__(
        self,
        grpc_debug_server_addresses: Addresses,
        thread_name_filter: str | None = None,
        send_traceback_and_source_code: bool = True,
    ) -> None:
        agent = agent_for(grpc_debug_server_addresses, _FRAMEWORK)
        self._report_to(agent, thread_name_filter, with_stacks=send_traceback_and_source_code)


class GrpcDebugHook(DebugHook):
    """The same, watching the ops that `watch_fn` allows."""

    def __init__(
        self,
        grpc_debug_server_addresses: Addresses,
        watch_fn: WatchFn | None = None,
        thread_name_filter: str | None = None,
    ) -> None:
        agent = agent_for(grpc_debug_server_addresses, _FRAMEWORK)
        self._report_to(agent, thread_name_filter, watch_fn)


class LocalCLIDebugHook(DebugHook):
    """Debugs a monitored session or an estimator with a console in the script's own terminal."""

    def __init__(
        self,
        ui_type: str = "readline",
        dump_root: str | None = None,
        thread_name_filter: str | None = None,
        config_file_path: str | None = None,
    ) -> None:
        self._report_to(_local_agent(ui_type, dump_root, config_file_path), thread_name_filter)
