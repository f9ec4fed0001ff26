"""Drive a Stepgate server from Python, read a recording, or compare two runs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stepgate_client.api.client import Client
from stepgate_client.api.comparison import Comparison
from stepgate_client.api.errors import CommandError, ServerError
from stepgate_client.api.results import Notice, Result

if TYPE_CHECKING:
    from stepgate_client.compare.runs import TraceError
    from stepgate_client.compare.steps import compare_traces
    from stepgate_client.launch.tracing import trace
    from stepgate_common.recording.dump_dir import DebugDumpDir

__all__ = [
    "Client", "CommandError", "Comparison", "DebugDumpDir", "Notice", "Result", "ServerError",
    "TraceError", "compare_traces", "trace",
]  # fmt: skip
_LATE = {
    "DebugDumpDir": "stepgate_common.recording.dump_dir",
    "TraceError": "stepgate_client.compare.runs",
    "compare_traces": "stepgate_client.compare.steps",
    "trace": "stepgate_client.launch.tracing",
}
"""These need numpy, without which a console starts sooner."""


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LATE[name]), name)
