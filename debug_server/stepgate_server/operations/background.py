"""What a server does in the background, beside answering calls."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from stepgate_common.recording.writer import DEFAULT_BYTES, RecordingWriter
from stepgate_server.core.heartbeats import keep_time
from stepgate_server.core.hub import Hub
from stepgate_server.operations.max_hold import MAX_HOLD_SECONDS, limit_holds
from stepgate_server.operations.on_finding import FindingProgram
from stepgate_server.store import playback
from stepgate_server.store.evidence import EvidenceRecorder
from stepgate_server.store.recorder import Recorder


@dataclass(frozen=True)
class BackgroundSettings:
    folder: str | None = None
    """Where to record."""
    folder_bytes: int | None = None
    keeps_evidence: bool = False
    """Whether, with no `folder`, evidence that nobody saw goes to the user's state folder."""
    max_hold: float = MAX_HOLD_SECONDS
    """How many seconds a job may be held with no console attached. It may be infinite."""
    on_finding: str | None = None
    """A command to run with each finding."""
    playback: str | None = None
    """A recording to show."""


@contextmanager
def running_background(hub: Hub, background: BackgroundSettings) -> Iterator[None]:
    """Keep the hub's time and run the rest, on the running loop. Raises StepgateError at once."""
    with ExitStack() as stack:
        program = None if background.on_finding is None else FindingProgram(background.on_finding)
        if background.playback is not None:
            playback.load(hub, background.playback)
        if recorder := _recorder(hub, background):
            stack.callback(recorder.close)
        tasks = [keep_time(hub)]
        if background.playback is None:
            tasks.append(limit_holds(hub, background.max_hold, recorder))
        if program:
            hub.listeners.append(program.hear)
            tasks.append(program.serve())
        for task in tasks:
            stack.callback(asyncio.create_task(task).cancel)
        yield


def _recorder(hub: Hub, background: BackgroundSettings) -> Recorder | None:
    if background.folder is None:
        return EvidenceRecorder(hub) if background.keeps_evidence else None
    writer = RecordingWriter(background.folder, background.folder_bytes or DEFAULT_BYTES)
    return Recorder(hub, writer.file.parent.absolute(), writer.max_bytes, lambda: writer)
