"""Drive a Stepgate server from Python."""

from stepgate_client._client import Client
from stepgate_client._errors import CommandError, ServerError
from stepgate_client._results import Notice, Result

__all__ = ["Client", "CommandError", "Notice", "Result", "ServerError"]
