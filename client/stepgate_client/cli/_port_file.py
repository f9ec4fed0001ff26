"""`--port-file`: how a program learns which port a server has taken, and that it is up."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stepgate_client.api.files import replacing


@contextmanager
def port_file(path: str | None, port: int) -> Iterator[None]:
    """The file appears whole, and goes with the server unless another has taken it over."""
    if path is None:
        yield
        return
    line = f"{port}\n".encode()
    with replacing(path) as file:
        file.write(line)
    given = os.path.expanduser(path)
    written = os.path.realpath(given) if os.path.isfile(given) else None
    try:
        yield
    finally:
        if written:
            with suppress(OSError), open(written, "rb") as file:
                if file.read(len(line) + 1) == line:
                    os.unlink(written)
