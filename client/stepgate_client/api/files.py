"""Writing files on the console's machine."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from stepgate_client.api.errors import CommandError
from stepgate_common.files import atomic_write


@contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """Opens a file that takes the place of `path` only once it is whole.

    It holds a job's data, so only its owner may read it, whoever could read the one before.
    """
    try:
        given = Path(os.path.expanduser(path))
        if given.exists() and not given.is_file():
            # A device or a pipe must be written to, never replaced.
            with given.open("wb") as file:
                yield file
            return
        with atomic_write(os.path.realpath(given)) as file:
            yield file
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CommandError(f"Cannot write {path}: {reason}. Choose another path.") from error
