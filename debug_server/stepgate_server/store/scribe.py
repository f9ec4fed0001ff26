"""The thread that writes a recording, so that a slow or failing disk never holds up the server."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from stepgate_protos.errors import RecordingError
from stepgate_protos.recording.writer import RecordingWriter

MAX_TASKS = 256
MAX_WAITING_BYTES = 2**27
CLOSE_SECONDS = 5.0
_log = logging.getLogger("stepgate.server")


class Task(NamedTuple):
    write: Callable[[RecordingWriter], object]
    what: str = ""
    """What is lost if it cannot be written, and how many of them; "" if it will be tried again."""
    items: int = 1
    size: int = 0


class Scribe:
    """Writes tasks in order. What does not fit its queue, or fails, is counted in the recording."""

    def __init__(self, writer: RecordingWriter) -> None:
        self.failures = 0
        """How many tasks were lost. When this grows, whatever must not be lost is sent again."""
        self._writer = writer
        self._tasks: deque[Task] = deque()
        self._lost: Counter[str] = Counter()
        self._changed = threading.Condition()
        self._closing = self._failing = False
        self._thread = threading.Thread(target=self._run, name="stepgate-scribe", daemon=True)
        self._thread.start()

    def submit(self, task: Task) -> None:
        with self._changed:
            waiting = sum(each.size for each in self._tasks)
            if len(self._tasks) >= MAX_TASKS or waiting + task.size > MAX_WAITING_BYTES:
                self._lose(task)
            else:
                self._tasks.append(task)
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join(CLOSE_SECONDS)

    def _lose(self, task: Task) -> None:
        with self._changed:
            self.failures += 1
            if task.what:
                self._lost[task.what] += task.items

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._tasks or self._closing)
                if not self._tasks:
                    self._writer.close()
                    return
                task = self._tasks.popleft()
            self._write(task)

    def _write(self, task: Task) -> None:
        written = False
        try:
            task.write(self._writer)
            written = True
            with self._changed:
                lost = dict(self._lost)
            for what, count in lost.items():
                self._writer.note_dropped(what, count)
                with self._changed:
                    self._lost -= Counter({what: count})
            self._failing = False
        except Exception as error:
            if not written:
                self._lose(task)
            if not self._failing:
                reason = error if isinstance(error, RecordingError) else repr(error)
                _log.warning("recording failed; jobs go on, and it is tried again. %s", reason)
            self._failing = True
