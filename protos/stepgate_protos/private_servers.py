"""How one user's processes learn the token of a server that was started just for them.

The server leaves the token in a folder that only its user can read, in a file named for its port,
and keeps the file locked. So a file that a killed server left behind is never believed.
"""

import fcntl
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stepgate_protos.access import MAX_TOKEN_LENGTH, AccessError
from stepgate_protos.address import DEFAULT_HOST, Address


@contextmanager
def offer_token(port: int, token: str) -> Iterator[None]:
    """Let this user's other processes find `token` while the block lasts."""
    for folder in _folders():
        with suppress(OSError):
            folder.mkdir(mode=0o700, exist_ok=True)
            if _is_private(folder):
                descriptor, draft = tempfile.mkstemp(dir=folder)
                break
    else:
        raise AccessError(
            f"Cannot keep the server's token in {folder}, which must be yours alone. "
            "Set TMPDIR to a folder that you can write to."
        )
    path = folder / _name(port)
    with open(descriptor, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        print(token, file=file, flush=True)
        os.replace(draft, path)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def offered_token(address: Address) -> str | None:
    """Return the token of this user's private server at `address`, if one is running there."""
    if address.host not in (DEFAULT_HOST, "localhost"):
        return None
    for folder in _folders():
        with suppress(OSError):
            if _is_private(folder):
                with open(folder / _name(address.port)) as file:
                    try:
                        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    except BlockingIOError:
                        return file.readline(MAX_TOKEN_LENGTH).strip()
    return None


def _name(port: int) -> str:
    return f"{port}.v1.token"


def _folders() -> list[Path]:
    # /tmp comes first because a launcher may give its workers another TMPDIR.
    parents = ["/tmp", *filter(None, [os.environ.get("TMPDIR")])]
    return [Path(parent, f"stepgate-{os.geteuid()}") for parent in parents]


def _is_private(folder: Path) -> bool:
    found = folder.lstat()
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o77
