"""The errors that a client raises."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stepgate_common.errors import StepgateError

if TYPE_CHECKING:
    from stepgate_client.api.results import Result


class ServerError(StepgateError, ConnectionError):
    """The server cannot be reached, refused the call, or did not answer in time."""


class CommandError(StepgateError):
    """The server answered that a command failed. `result` holds whatever else it returned."""

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result


class UnsupportedCommandError(CommandError):
    """A value was asked for that the framework, or a recording, cannot give."""
