"""What a server does in the background, beside answering calls."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from stepgate_common.recording.writer import DEFAULT_BYTES, RecordingWriter
from stepgate_server.core.hub import Hub
from stepgate_server.oncall.max_hold import MAX_HOLD_SECONDS, limit_holds
from stepgate_server.oncall.on_finding import FindingProgram
from stepgate_server.store import playback
from stepgate_server.store.evidence import EvidenceRecorder
from stepgate_server.store.recorder import Recorder


@dataclass(frozen=True)
class Duties:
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
def on_duty(hub: Hub, duties: Duties) -> Iterator[None]:
    """Keep the hub's time and do the duties, on the running loop. Raises StepgateError at once."""
    with ExitStack() as stack:
        program = None if duties.on_finding is None else FindingProgram(duties.on_finding)
        if duties.playback is not None:
            playback.load(hub, duties.playback)
        if recorder := _recorder(hub, duties):
            stack.callback(recorder.close)
        chores = [hub.keep_time()]
        if duties.playback is None:
            chores.append(limit_holds(hub, duties.max_hold, recorder))
        if program:
            hub.listeners.append(program.hear)
            chores.append(program.serve())
        for chore in chores:
            stack.callback(asyncio.create_task(chore).cancel)
        yield


def _recorder(hub: Hub, duties: Duties) -> Recorder | None:
    if duties.folder is None:
        return EvidenceRecorder(hub) if duties.keeps_evidence else None
    writer = RecordingWriter(duties.folder, duties.folder_bytes or DEFAULT_BYTES)
    return Recorder(hub, writer.file.parent.absolute(), writer.max_bytes, lambda: writer)
