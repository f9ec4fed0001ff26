"""TensorFlow 1's names, on Stepgate's numpy graph engine: `from stepgate import tf`."""

import sys as _sys
import typing as _typing

from stepgate import _connection
from stepgate.graph.api.core import *  # noqa: F403
from stepgate.graph.api.training import *  # noqa: F403
from stepgate.graph.app import compat as _compat
from stepgate.graph.base import namespace as _namespace
from stepgate.graph.op_api.ops import *  # noqa: F403
from stepgate.graph.runtime import observer as _observer

__version__ = VERSION = "1.15.0"
"""The release of TensorFlow whose names these are."""

compat = _namespace.Namespace(
    "tf.compat",
    v1=_sys.modules[__name__],
    as_bytes=_compat.as_bytes,
    as_str=_compat.as_text,
    as_text=_compat.as_text,
)


def __getattr__(name: str) -> _typing.Any:
    raise _namespace.missing_name("tf", name, globals())


def _attach() -> _observer.Observer | None:
    """Debug each new session if the process is connected; only then is gRPC imported."""
    agent = _connection.connected_agent("graph")
    if agent is None:
        return None
    from stepgate.adapters.graph.observer import GraphObserver

    return GraphObserver(agent)


_observer.FOR_NEW_SESSIONS.append(_attach)
