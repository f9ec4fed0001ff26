"""Where Stepgate keeps what outlasts a run, and how it writes a file."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO


def state_folder() -> Path:
    home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(os.path.expanduser(home), "stepgate").absolute()


def evidence_folder() -> Path:
    """The recording of every server that has no `--dir`."""
    return state_folder() / "evidence"


@contextmanager
def atomic_write(
    path: str | Path, *, mode: int = 0o600, overwrite: bool = True
) -> Iterator[BinaryIO]:
    """Yield a file that appears at `path` only once it is complete and on disk.

    Without `overwrite`, the first of several writers wins, and the others change nothing.
    """
    draft = Path(path).with_name(f".stepgate-{secrets.token_hex(8)}")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if overwrite or not _linked(draft, path):
            os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _linked(draft: Path, path: str | Path) -> bool:
    try:
        os.link(draft, path)
    except OSError as error:  # Not every file system has hard links.
        return isinstance(error, FileExistsError)
    return True
