"""How one user's processes learn the token of a server that the same user runs on loopback.

The server leaves the token in a folder that only its user can read, in a file named for its
address, and keeps the file locked. So a file that a killed server left behind is never believed.
"""

import fcntl
import os
import socket
import stat
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from stepgate_common.files import atomic_write, state_folder
from stepgate_common.transport.access import MAX_TOKEN_LENGTH, AccessError
from stepgate_common.transport.address import Address


class Offer(NamedTuple):
    token: str
    private: bool
    """Whether the server belongs to one program, such as `run`, and so never uses TLS."""


class OfferFile:
    """Lets this user's other processes find the token for `address`, until it is closed."""

    def __init__(self, address: Address, offer: Offer) -> None:
        self._token, self._name = offer.token, _name(address, private=offer.private)
        self.path, self._file = self._write()

    def renew(self) -> None:
        """Keep the file from a program that cleans out old ones, or put it back after that."""
        with suppress(OSError, AccessError):
            if self._is_in_place():
                os.utime(self.path)
            else:
                old, (self.path, self._file) = self._file, self._write()
                old.close()

    def close(self) -> None:
        with self._file, suppress(OSError):
            if self._is_in_place():
                self.path.unlink()

    def _is_in_place(self) -> bool:
        return self.path.exists() and os.path.samestat(
            self.path.stat(), os.fstat(self._file.fileno())
        )

    def _write(self) -> tuple[Path, IO[str]]:
        for folder in (folders := _folders()):
            with suppress(OSError):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                if _is_private(folder):
                    return folder / self._name, _write_locked(folder / self._name, self._token)
        raise AccessError(
            f"Cannot keep the server's token in {folders[0]}, which must be yours alone. "
            "Set TMPDIR to a folder that you can write to."
        )


def find_offer(address: Address) -> Offer | None:
    """Return the token of this user's server at `address`, if one is running there."""
    for folder in _folders() if address.is_loopback else ():
        for private in (True, False):
            with suppress(OSError):
                path = folder / _name(address, private=private)
                if _is_private(folder) and (token := _read_locked(path)):
                    return Offer(token, private)
    return None


def _write_locked(path: Path, token: str) -> IO[str]:
    with atomic_write(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(f"{token}\n".encode())
        return open(os.dup(file.fileno()))  # The lock lasts as long as this copy.


def _read_locked(path: Path) -> str | None:
    with open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.readline(MAX_TOKEN_LENGTH).strip()
    return None


def _name(address: Address, *, private: bool) -> str:
    return f"{'private-' * private}{address.host}-{address.port}.token"


def _folders() -> list[Path]:
    # /tmp comes first because a launcher may give its workers another TMPDIR.
    parents = ["/tmp", *filter(None, [os.environ.get("TMPDIR")])]
    shared = [Path(parent, f"stepgate-{os.geteuid()}") for parent in parents]
    # Another user can take those names first. A home folder may be shared between machines.
    return [*shared, state_folder() / f"tokens-{socket.gethostname()}"]


def _is_private(folder: Path) -> bool:
    found = folder.lstat()
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o77
