"""What a server does in the background, beside answering calls."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from stepgate_protos.recording.writer import DEFAULT_BYTES
from stepgate_server.core.hub import Hub
from stepgate_server.oncall.max_hold import limit_holds
from stepgate_server.oncall.on_finding import FindingProgram
from stepgate_server.store import playback
from stepgate_server.store.recorder import Recorder


@dataclass(frozen=True)
class Duties:
    folder: str | None = None
    """Where to record."""
    folder_bytes: int | None = None
    max_hold: float | None = None
    """How many seconds a job may be held with no console attached."""
    on_finding: str | None = None
    """A command to run with each finding."""
    playback: str | None = None
    """A recording to show."""


@contextmanager
def on_duty(hub: Hub, duties: Duties) -> Iterator[None]:
    """Keep the hub's time and do the duties, on the running loop. Raises StepgateError at once."""
    with ExitStack() as stack:
        program = None if duties.on_finding is None else FindingProgram(duties.on_finding)
        if duties.playback is not None:
            playback.load(hub, duties.playback)
        if duties.folder is not None:
            stack.callback(Recorder(hub, duties.folder, duties.folder_bytes or DEFAULT_BYTES).close)
        chores = [hub.keep_time()]
        if duties.max_hold:
            chores.append(limit_holds(hub, duties.max_hold))
        if program:
            hub.listeners.append(program.hear)
            chores.append(program.serve())
        for chore in chores:
            stack.callback(asyncio.create_task(chore).cancel)
        yield
