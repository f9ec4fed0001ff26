"""Cut a message down to a size that can be kept, whatever its fields are."""

from typing import Any

from google.protobuf.message import Message

MAX_FINDING_BYTES = 16 << 10
_CUTS = ((2000, 200), (400, 32), (100, 8), (20, 1))
"""Ever harsher limits on the characters in a string and the items in a list."""


def cut_to(message: Message, limit: int) -> None:
    """Shorten strings and lists in place, until the message takes at most `limit` bytes."""
    for characters, items in _CUTS:
        if message.ByteSize() <= limit:
            return
        message.DiscardUnknownFields()
        _cut(message, characters, items)


def _cut(message: Message, characters: int, items: int) -> None:
    def short(value: Any) -> Any:
        if isinstance(value, Message):
            _cut(value, characters, items)
        elif isinstance(value, str) and len(value) > characters:
            return f"{value[:characters]}..."
        elif isinstance(value, bytes):
            return value[:characters]
        return value

    for field, value in message.ListFields():
        if isinstance(value, str | bytes):
            setattr(message, field.name, short(value))
        elif isinstance(value, Message):
            short(value)
        elif hasattr(value, "keys"):  # A key that was cut would name something else.
            for place, key in enumerate(sorted(value)):
                if place >= items or short(key) != key:
                    del value[key]
        elif hasattr(value, "extend"):
            del value[items:]
            for place, item in enumerate(value):
                if (cut := short(item)) is not item:
                    value[place] = cut
