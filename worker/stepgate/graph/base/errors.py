"""The errors that a run can raise, under TensorFlow's names and codes."""

from typing import Any

from typing_extensions import Self


class OpError(Exception):
    """An op failed while the graph ran."""

    error_code = 2

    def __init__(self, node_def: Any, op: Any, message: str, error_code: int | None = None) -> None:
        super().__init__(node_def, op, message)
        self.node_def = node_def
        self.op = op
        self.message = message
        if error_code is not None:
            self.error_code = error_code

    @classmethod
    def of(cls, message: str) -> Self:
        """Make the error in a kernel; the executor adds the op."""
        return cls(None, None, message)

    def __reduce__(self) -> tuple[Any, ...]:
        # The op would drag its whole graph to the other process.
        return type(self), (None, None, str(self), self.error_code)

    def __str__(self) -> str:
        if self.op is None:
            return self.message
        where = "".join(f" (defined at {site.file}:{site.line})" for site in self.op.stack[-1:])
        return f"{self.message}\n\t [[node {self.op.name}{where}]]"


class CancelledError(OpError):
    """The op was cancelled, as when its queue or session closes."""

    error_code = 1


class UnknownError(OpError):
    """A failure of no other kind."""


class InvalidArgumentError(OpError):
    """An op got a value that it cannot take."""

    error_code = 3


class DeadlineExceededError(OpError):
    """The run outlasted its timeout."""

    error_code = 4


class NotFoundError(OpError):
    """A file or a key does not exist."""

    error_code = 5


class AlreadyExistsError(OpError):
    """What was to be created exists."""

    error_code = 6


class PermissionDeniedError(OpError):
    """The caller may not do this."""

    error_code = 7


class ResourceExhaustedError(OpError):
    """Memory or another resource ran out."""

    error_code = 8


class FailedPreconditionError(OpError):
    """State is not ready, as with a variable that has no value yet."""

    error_code = 9


class AbortedError(OpError):
    """The op was abandoned."""

    error_code = 10


class OutOfRangeError(OpError):
    """An input has ended."""

    error_code = 11


class UnimplementedError(OpError):
    """The op does not handle this case."""

    error_code = 12


class InternalError(OpError):
    """The engine broke one of its own rules."""

    error_code = 13


class UnavailableError(OpError):
    """Something that the op needs cannot be reached."""

    error_code = 14


class DataLossError(OpError):
    """Stored data is damaged."""

    error_code = 15


def as_op_error(error: Exception, op: Any) -> OpError:
    """Return the OpError that stands for what a kernel of `op` raised."""
    if isinstance(error, OpError):
        failure = error
    elif isinstance(error, MemoryError):
        failure = ResourceExhaustedError.of(f"Out of memory: {error}")
    elif isinstance(error, ValueError | TypeError | IndexError | ArithmeticError):
        failure = InvalidArgumentError.of(str(error))
    else:
        failure = UnknownError.of(f"{type(error).__name__}: {error}")
    if failure.op is None:
        failure.op = op
    return failure
