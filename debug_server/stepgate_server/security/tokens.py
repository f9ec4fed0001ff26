"""Who may use a server: the choice of its token, and the files in which tokens are kept."""

import os
from pathlib import Path
from typing import NamedTuple

from stepgate_common.files import atomic_write
from stepgate_common.transport.access import (
    AccessError,
    find_token,
    is_worker_token,
    new_token,
    worker_token,
)


class TokenFiles(NamedTuple):
    """A console token, and where it and the workers' token are kept."""

    console: Path
    worker: Path

    def read(self) -> str:
        return console_token(str(self.console)) or ""

    def __str__(self) -> str:
        return (
            f"For consoles: export STEPGATE_TOKEN_FILE={self.console}\n"
            f"For workers:  export STEPGATE_TOKEN_FILE={self.worker}"
        )


def console_token(file: str | None = None) -> str | None:
    """Return the token that a server is given, in `file` or by the environment."""
    token = find_token(file)
    if token and is_worker_token(token):
        raise AccessError("That is a worker's token. The server needs the one in console.token.")
    return token


def make_token_files(folder: str | None = None) -> TokenFiles:
    """Write both tokens for this user alone.

    A console token that is there already is kept, so that workers can rejoin a restarted server.
    """
    home = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    where = Path(os.path.expanduser(folder or os.path.join(home, "stepgate"))).absolute()
    files = TokenFiles(where / "console.token", where / "worker.token")
    try:
        where.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not files.console.exists():  # Two servers that start at once must agree on one.
            _write(files.console, new_token(), overwrite=False)
        derived = worker_token(files.read())
        if not files.worker.exists() or files.worker.read_bytes().strip() != derived.encode():
            _write(files.worker, derived, overwrite=True)
    except OSError as error:
        raise AccessError(
            f"Cannot keep tokens in {where}: {error.strerror}. Run `stepgate token DIR` on a "
            "folder that you can write to, and set STEPGATE_TOKEN_FILE as it says."
        ) from None
    return files


def _write(path: Path, token: str, *, overwrite: bool) -> None:
    with atomic_write(path, overwrite=overwrite) as file:
        file.write(f"{token}\n".encode())
