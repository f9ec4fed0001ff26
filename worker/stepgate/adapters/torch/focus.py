"""Which calls the hooks should look at. They read this on every call, so it is plain attributes."""

from threading import get_ident
from typing import Any


class Focus:
    """Where the training thread is, as far as the hooks care."""

    __slots__ = ("idle", "recording", "replaying", "suspended", "thread")

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.thread = get_ident()
        """The thread that trains. Other threads' calls pass by."""
        self.idle = True
        """False inside a call that is already being followed, whose inner calls pass by."""
        self.recording: Any = None
        """The recording that wants to know of inner modules, if any."""
        self.replaying = False
        self.suspended = 0


focus = Focus()
