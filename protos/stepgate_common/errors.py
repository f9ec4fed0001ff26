"""The errors that a user may see. Each message names the cause and the next step."""


class StepgateError(Exception):
    """Something that the user can put right. It is shown as its message, with no traceback."""


class AddressError(StepgateError, ValueError):
    """An address is malformed."""


class CodecError(StepgateError, ValueError):
    """A tensor cannot be encoded, or its pieces are damaged or past a limit."""


class ExpressionError(StepgateError, ValueError):
    """An expression, a condition or a pattern is malformed, or past a limit."""


class NoValueError(StepgateError):
    """A tensor exists but has no value now. The message is a short phrase: "uninitialised"."""


class UnsupportedError(StepgateError):
    """The framework, or a recording, cannot do what was asked."""


def quoted(text: str, limit: int = 60) -> str:
    """Return a user's text for a message: in quotes, cut short, and with escape codes as text."""
    return repr(text if len(text) <= limit else text[:limit] + "...")


class RecordingError(StepgateError):
    """A recording is missing, damaged, from a later release, or cannot be written."""
