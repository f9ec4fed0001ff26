"""The console for scripts and notebooks."""

from __future__ import annotations

import os
from collections.abc import Generator
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from stepgate_client.api.connection import Connection, Subscription
from stepgate_client.api.errors import CommandError
from stepgate_client.api.results import Notice, Result
from stepgate_protos.v1.inspect_pb2 import ReadQuery

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MAX_RANK = 2**32 - 1


class Client:
    """A connection to a debug server, with its own focus and settings.

    Raises ServerError within five seconds if no server answers at `address`.
    """

    def __init__(self, address: str) -> None:
        self._connection = Connection(address)
        self._owned = ExitStack()

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Self:
        """Opens a recording, on a private server that ends when the client is closed."""
        from stepgate_client.api.embedded import recording_server

        with ExitStack() as stack:
            client = cls(stack.enter_context(recording_server(folder)))
            client._owned = stack.pop_all()
        return client

    def execute(self, line: str, *, timeout: float | None = None) -> Result:
        """Runs one console command, and raises CommandError if it fails.

        `step`, `continue` and the like return at the next stop. After `timeout` seconds it raises
        ServerError instead, and the job goes on.
        """
        result = self._connection.finish(line, self._connection.start(line, timeout=timeout))
        if result.error:
            raise CommandError(result.error, result)
        return result

    def tensor(self, expression: str, rank: int | None = None) -> NDArray[Any]:
        """Fetches a tensor by name, or an expression's value, from `rank` or the rank in focus."""
        if rank is not None and not 0 <= rank <= _MAX_RANK:
            raise CommandError(f"There is no rank {rank}. `workers` lists the ranks.")
        return self._connection.read(ReadQuery(expression=expression), rank)

    def complete(self, line: str) -> list[str]:
        """The lines that `line` may become when its last word is completed."""
        replace, candidates = self._connection.complete(line)
        return [line[: len(line) - replace] + candidate for candidate in candidates]

    def notices(self, *, timeout: float | None = None) -> Generator[Notice, None, None]:
        """Yields what happens to any job from this call on, for `timeout` seconds or for ever.

        The client counts as an attached console until the generator is closed.
        """
        return self._follow(self._connection.subscribe(timeout))

    def _follow(self, subscription: Subscription) -> Generator[Notice, None, None]:
        with closing(subscription):
            for notice in subscription:
                self._connection.saw(notice)
                yield notice

    def close(self) -> None:
        """Leaves the server. A held job stays held."""
        self._connection.close()
        self._owned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({str(self._connection.address)!r})"
