"""What a server sends back: the result of a command, and notices."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from stepgate_client.api.blocks import Block


class _Blocks(Mapping[str, Any]):
    """The data of some blocks by key, which prints as a console would show it."""

    def __init__(self, blocks: Iterable[Block]) -> None:
        self.blocks = tuple(blocks)
        self._data = {block.key: block.data for block in self.blocks}

    def __getitem__(self, key: str) -> Any:
        if key not in self._data:
            raise KeyError(f"{key!r} is not in this result; it has {list(self._data)}")
        return self._data[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._data)

    def __len__(self) -> int:
        return len(self._data)

    def __repr__(self) -> str:
        from stepgate_client.render.terminal import render

        return render(self.blocks)

    def _repr_html_(self) -> str:
        from stepgate_client.render.notebook import render_html

        return render_html(self.blocks)


class Result(_Blocks):
    """What one command returned. It maps the keys that `--json` prints to their data."""

    def __init__(
        self,
        command: str,
        blocks: Iterable[Block] = (),
        *,
        error: str = "",
        status: str = "",
        unsupported: bool = False,
    ) -> None:
        super().__init__(blocks)
        self.command = command
        self.error = error
        self.unsupported = unsupported
        """Whether the error is that this kind of job cannot do that."""
        self.status = status

    def as_json(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        head: dict[str, Any] = {"command": self.command, "ok": not self.error}
        if self.error:
            head["error"] = self.error
        return head | {key: data for key, data in self.items() if key not in head}


class Notice(_Blocks):
    """Something that happened to a job.

    `event` is "joined", "stopped", "resumed", "finding", "warning", "lost", "restarted" or
    "ended". `stop` numbers the job's present stop, and is 0 while it runs. `dropped` counts
    notices missed before this one.
    """

    def __init__(
        self,
        job: str,
        event: str,
        blocks: Iterable[Block] = (),
        *,
        stop: int = 0,
        status: str = "",
        dropped: int = 0,
    ) -> None:
        super().__init__(blocks)
        self.job = job
        self.event = event
        self.stop = stop
        self.status = status
        self.dropped = dropped
