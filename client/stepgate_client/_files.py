"""Writing files on the console's machine."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from stepgate_client._errors import CommandError


@contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """Opens a file that takes the place of `path` only once it is whole."""
    try:
        given = Path(os.path.expanduser(path))
        if given.exists() and not given.is_file():
            # A device or a pipe must be written to, never replaced.
            with given.open("wb") as file:
                yield file
            return
        target = Path(os.path.realpath(given))
        partial = target.with_name(f".stepgate-{secrets.token_hex(8)}")
        try:
            with partial.open("xb") as file:
                yield file
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CommandError(f"Cannot write {path}: {reason}. Choose another path.") from error
