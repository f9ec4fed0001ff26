"""Bringing a session to the point where it can train: restored or initialized, and checked."""

from collections.abc import Callable
from typing import Any

from typing_extensions import Self

from stepgate.graph.base.namespace import unsupported
from stepgate.graph.framework.default_graph import GraphKeys, get_collection, get_default_graph
from stepgate.graph.ops.basic import group
from stepgate.graph.runtime.observer import unobserved
from stepgate.graph.runtime.session import Session
from stepgate.graph.train.saver import Saver, default_saver
from stepgate.graph.train.summary_ops import merge_all
from stepgate.graph.variables.variables import (
    global_variables_initializer,
    local_variables_initializer,
    report_uninitialized_variables,
    tables_initializer,
)


def from_collection(key: str, make: Callable[[], Any]) -> Any:
    """Return the graph's one item under `key`, making it if there is none."""
    found = get_collection(key)
    if found:
        return found[0]
    if (made := make()) is not None:
        get_default_graph().add_to_collection(key, made)
    return made


def default_local_init_op() -> Any:
    return group(local_variables_initializer(), tables_initializer())


DEFAULT_PARTS: dict[str, Callable[[], Any]] = {
    "init_op": lambda: from_collection(GraphKeys.INIT_OP, global_variables_initializer),
    "ready_op": lambda: from_collection(GraphKeys.READY_OP, report_uninitialized_variables),
    "local_init_op": lambda: from_collection(GraphKeys.LOCAL_INIT_OP, default_local_init_op),
    "summary_op": lambda: from_collection(GraphKeys.SUMMARY_OP, merge_all),
    "saver": default_saver,
}


class Scaffold:
    """The ops that training needs besides the model. Those left out get defaults."""

    default_local_init_op = staticmethod(default_local_init_op)

    def __init__(
        self,
        init_op: Any = None,
        init_feed_dict: Any = None,
        init_fn: Callable[["Scaffold", Any], None] | None = None,
        ready_op: Any = None,
        ready_for_local_init_op: Any = None,
        local_init_op: Any = None,
        summary_op: Any = None,
        saver: Saver | None = None,
        copy_from_scaffold: "Scaffold | None" = None,
        local_init_feed_dict: Any = None,
    ) -> None:
        self.init_op, self.init_feed_dict, self.init_fn = init_op, init_feed_dict, init_fn
        self.ready_op, self.ready_for_local_init_op = ready_op, ready_for_local_init_op
        self.local_init_op, self.local_init_feed_dict = local_init_op, local_init_feed_dict
        self.summary_op, self.saver = summary_op, saver
        for name, value in vars(copy_from_scaffold).items() if copy_from_scaffold else ():
            if getattr(self, name) is None:
                setattr(self, name, value)

    def finalize(self) -> Self:
        """Fill in the defaults, and close the graph to new ops."""
        for name, make in DEFAULT_PARTS.items():
            if getattr(self, name) is None:
                setattr(self, name, make())
        if self.saver:
            self.saver.build()
        get_default_graph().finalize()
        return self


def prepare_session(scaffold: Scaffold, master: str, config: Any, checkpoint: str | None) -> Any:
    """Return a session on the default graph, restored from `checkpoint` or else initialized."""
    unsupported("a training session, which is local,", master=master or None)
    session = Session(config=config)
    try:
        with unobserved():
            if checkpoint and scaffold.saver:
                scaffold.saver.restore(session, checkpoint)
            else:
                if scaffold.init_op is not None:
                    session.run(scaffold.init_op, scaffold.init_feed_dict)
                if scaffold.init_fn is not None:
                    scaffold.init_fn(scaffold, session)
            _check_ready(session, scaffold.ready_for_local_init_op)
            if scaffold.local_init_op is not None:
                session.run(scaffold.local_init_op, scaffold.local_init_feed_dict)
            _check_ready(session, scaffold.ready_op)
    except BaseException:
        session.close()
        raise
    return session


def _check_ready(session: Any, ready_op: Any) -> None:
    missing = None if ready_op is None else session.run(ready_op)
    if missing is not None and missing.size:
        names = ", ".join(name.decode() for name in missing)
        raise RuntimeError(
            f"Init operations did not make model ready. Variables not initialized: {names}"
        )
