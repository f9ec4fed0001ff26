"""The thread that writes a recording, so that a slow or failing disk never holds up the server."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from stepgate_common.errors import RecordingError
from stepgate_common.recording.writer import RecordingWriter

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


class WriteQueue:
    """Writes tasks in order. What does not fit its queue, or fails, is counted in the recording."""

    def __init__(self, open_writer: Callable[[], RecordingWriter]) -> None:
        """`open_writer` is called for the first task, and again until it succeeds."""
        self.failures = 0
        """How many tasks were lost. When this grows, whatever must not be lost is sent again."""
        self._open_writer = open_writer
        self._writer: RecordingWriter | None = None
        self._tasks: deque[tuple[Task, Future[object]]] = deque()
        self._lost: Counter[str] = Counter()
        self._changed = threading.Condition()
        self._closing = self._failing = False
        self._thread = threading.Thread(target=self._run, name="stepgate-recording", daemon=True)
        self._thread.start()

    def submit(self, task: Task) -> Future[object]:
        """Return what the task will return, or None if it is lost."""
        outcome: Future[object] = Future()
        outcome.set_running_or_notify_cancel()  # Whoever waits for it may give up, but not undo it.
        with self._changed:
            waiting = sum(each.size for each, _ in self._tasks)
            if len(self._tasks) >= MAX_TASKS or waiting + task.size > MAX_WAITING_BYTES:
                self._lose(task)
                outcome.set_result(None)
            else:
                self._tasks.append((task, outcome))
                self._changed.notify()
        return outcome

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
                    if self._writer:
                        self._writer.close()
                    return
                task, outcome = self._tasks.popleft()
            outcome.set_result(self._write(task))

    def _write(self, task: Task) -> object:
        written, result = False, None
        try:
            self._writer = self._writer or self._open_writer()
            result = task.write(self._writer)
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
        return result
