"""Drive a Stepgate server from Python, or read a recording."""

from typing import TYPE_CHECKING, Any

from stepgate_client.api.client import Client
from stepgate_client.api.errors import CommandError, ServerError
from stepgate_client.api.results import Notice, Result

if TYPE_CHECKING:
    from stepgate_common.recording.dump_dir import DebugDumpDir

__all__ = ["Client", "CommandError", "DebugDumpDir", "Notice", "Result", "ServerError"]


def __getattr__(name: str) -> Any:
    if name != "DebugDumpDir":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from stepgate_common.recording.dump_dir import DebugDumpDir  # A console starts without numpy.

    return DebugDumpDir
