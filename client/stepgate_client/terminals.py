"""Whether a prompt can be shown."""

import os


def has_terminal() -> bool:
    """Whether input and output are a terminal, and this process is in its foreground.

    A program started with `&` would be suspended as soon as it touched the terminal.
    """
    if not (os.isatty(0) and os.isatty(1)):
        return False
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        # Not the controlling terminal, so there is no job control to fall foul of.
        return True
