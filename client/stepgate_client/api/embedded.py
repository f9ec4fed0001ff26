"""A private debug server in a child process."""

from __future__ import annotations

import os
import select
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from stepgate_common.errors import StepgateError
from stepgate_common.programs import module_command
from stepgate_common.transport.address import DEFAULT_HOST

START_SECONDS = 60.0
STOP_SECONDS = 10.0


@contextmanager
def embedded_server(*serve_arguments: str) -> Iterator[str]:
    """Runs `stepgate serve` on a free loopback port, and yields its address.

    The server exits when its standard input closes, so it cannot outlive this process. It has a
    session of its own, where Ctrl-C does not reach it.
    """
    own = "--listen", f"{DEFAULT_HOST}:0", "--embedded", "--port-file", "/dev/stdout"
    with subprocess.Popen(
        module_command("stepgate_client", "serve", *own, *serve_arguments),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as server:
        assert server.stdin and server.stdout
        try:
            if not select.select([server.stdout], [], [], START_SECONDS)[0]:
                raise StepgateError(f"The debug server did not start in {START_SECONDS:.0f} s.")
            if not (port := server.stdout.readline().strip()).isdigit():
                raise StepgateError("The debug server did not start; its message is above.")
            yield f"{DEFAULT_HOST}:{port}"
        finally:
            server.stdin.close()
            try:
                server.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                server.kill()


def recording_server(folder: str | os.PathLike[str]) -> AbstractContextManager[str]:
    """The same, showing a recording. What is plainly no recording is refused before it starts."""
    from stepgate_common.recording.database import connect, file_in

    connect(file_in(folder), create=False).close()
    return embedded_server(f"--playback={os.fspath(folder)}")
