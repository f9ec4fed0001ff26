"""Where the training thread is, as far as the patches care. They read this on every call."""

from threading import get_ident
from typing import Any


class Context:
    __slots__ = (
        "awaits_engine",
        "compiled",
        "entry",
        "idle",
        "replay",
        "scan",
        "suspended",
        "thread",
        "trace",
    )

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.thread = get_ident()
        """The thread that trains. Other threads' calls pass by, unless they run its backward."""
        self.idle = True
        """False inside a call that is already being followed, whose inner calls pass by."""
        self.entry: Any = None
        """The tape's entry for that call, if it runs the script's own code."""
        self.trace: Any = None
        """The trace that wants to know of inner modules, if any."""
        self.scan: Any = None
        """The scan that is looking inside that call, if any."""
        self.replay: Any = None
        """The replay under way, if any."""
        self.compiled = 0
        """How many compiled functions are running."""
        self.awaits_engine: Any = False
        """Whether the next call of autograd's engine is followed; or the entry that it is in."""
        self.suspended = 0


context = Context()
