"""How long threads have waited for a processor. On a loaded machine, that is most of their work."""

from contextlib import suppress
from pathlib import Path


def queued_seconds(pid: int, thread: int) -> float:
    """Return 0 where the system does not say."""
    with suppress(OSError, ValueError, IndexError):
        return int(Path(f"/proc/{pid}/task/{thread}/schedstat").read_text().split()[1]) / 1e9
    return 0.0
