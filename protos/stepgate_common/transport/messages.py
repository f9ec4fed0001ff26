"""Copying protobuf messages."""

from typing import TypeVar

from google.protobuf.message import Message

_Kind = TypeVar("_Kind", bound=Message)


def copy_of(message: _Kind) -> _Kind:
    """Return a copy in memory of its own. A part of a message keeps the whole of it alive."""
    return type(message).FromString(message.SerializeToString())
