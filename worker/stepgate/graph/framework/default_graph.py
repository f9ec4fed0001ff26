"""The default graph, and the functions that act on it: scopes, collections and seeds."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from stepgate.graph.framework.defaults import DEFAULTS, pushed
from stepgate.graph.framework.graph import Graph, IndexedSlices, Operand, Operation

_DEFAULT_GRAPH_SEED = 87654321
_SEED_RANGE = 2**31 - 1


class GraphKeys:
    """The names of the standard collections."""

    GLOBAL_VARIABLES = VARIABLES = "variables"
    LOCAL_VARIABLES = "local_variables"
    METRIC_VARIABLES = "metric_variables"
    MODEL_VARIABLES = "model_variables"
    TRAINABLE_VARIABLES = "trainable_variables"
    MOVING_AVERAGE_VARIABLES = "moving_average_variables"
    SUMMARIES = "summaries"
    QUEUE_RUNNERS = "queue_runners"
    TABLE_INITIALIZERS = "table_initializer"
    REGULARIZATION_LOSSES = "regularization_losses"
    WEIGHTS = "weights"
    BIASES = "biases"
    ACTIVATIONS = "activations"
    UPDATE_OPS = "update_ops"
    LOSSES = "losses"
    SAVERS = "savers"
    INIT_OP = "init_op"
    LOCAL_INIT_OP = "local_init_op"
    READY_OP = "ready_op"
    SUMMARY_OP = "summary_op"
    GLOBAL_STEP = "global_step"
    EVAL_STEP = "eval_step"
    TRAIN_OP = "train_op"


_global_graph = Graph()


def get_default_graph() -> Graph:
    graphs: list[Graph] = DEFAULTS.graphs
    return graphs[-1] if graphs else _global_graph


def reset_default_graph() -> None:
    global _global_graph
    if DEFAULTS.graphs:
        raise AssertionError(
            "Do not use tf.reset_default_graph() inside `with graph.as_default()` or an open "
            "session's block. Leave the block, or create a new tf.Graph."
        )
    _global_graph = Graph()


def get_default_session() -> Any:
    return DEFAULTS.sessions[-1] if DEFAULTS.sessions else None


def default_session(session: Any) -> AbstractContextManager[Any]:
    return pushed(DEFAULTS.sessions, session)


def graph_of(values: Iterable[Any] | None) -> Graph:
    """Return the graph that holds these values, or else the default graph."""
    for value in values if values is not None else ():
        if isinstance(value, Operand | Operation | IndexedSlices):
            return value.graph
    return get_default_graph()


@contextmanager
def name_scope(
    name: str | None, default_name: str | None = None, values: Iterable[Any] | None = None
) -> Iterator[str]:
    """Prefix the names of new ops, in the graph of `values`."""
    graph = graph_of(values)
    with graph.as_default(), graph.name_scope(default_name if name is None else name) as scope:
        yield scope


def control_dependencies(control_inputs: Iterable[Any] | None) -> AbstractContextManager[None]:
    """Make new ops wait for these; None clears what outer blocks asked for."""
    return get_default_graph().control_dependencies(control_inputs)


def init_scope() -> AbstractContextManager[None]:
    """Build outside every branch, loop and control dependency."""
    return get_default_graph().building.using(controls=(), flow=None, forward=None)


def device(device_name_or_function: Any) -> AbstractContextManager[None]:
    return get_default_graph().device(device_name_or_function)


def colocate_with(op: Any, ignore_existing: bool = False) -> AbstractContextManager[None]:
    """Accept a placement hint."""
    return nullcontext()


def add_to_collection(name: Any, value: Any) -> None:
    get_default_graph().add_to_collection(name, value)


def add_to_collections(names: Any, value: Any) -> None:
    get_default_graph().add_to_collections(names, value)


def get_collection(key: Any, scope: str | None = None) -> list[Any]:
    return get_default_graph().get_collection(key, scope)


def get_collection_ref(key: Any) -> list[Any]:
    return get_default_graph().get_collection_ref(key)


def set_random_seed(seed: int | None) -> None:
    """Make the default graph's random ops repeat from session to session."""
    get_default_graph().seed = seed


def get_seed(op_seed: int | None) -> tuple[int, int] | tuple[None, None]:
    """Return the two seeds of the random op that is about to be built."""
    graph = get_default_graph()
    if graph.seed is None and op_seed is None:
        return None, None
    first = _DEFAULT_GRAPH_SEED if graph.seed is None else graph.seed
    second = graph.version if op_seed is None else op_seed
    seeds = int(first) % _SEED_RANGE, int(second) % _SEED_RANGE
    return (0, _SEED_RANGE) if seeds == (0, 0) else seeds
