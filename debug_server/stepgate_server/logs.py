"""The server's log: one JSON object a line, written by a thread that nothing waits for."""

import json
import logging
import os
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone

from stepgate_common.errors import StepgateError, quoted
from stepgate_server.core.events import JobEvent

MAX_WAITING_LINES = 1000
FLUSH_SECONDS = 1.0
_logger = logging.getLogger("stepgate.server")


def log_event(event: str, **fields: object) -> None:
    """Record something that is routine, and so never shown in a console."""
    _logger.info("%s", event, extra={"fields": {"event": event, **fields}})


def log_warning(event: str, message: str, **fields: object) -> None:
    """Record something that the person at the server's terminal is shown too."""
    _logger.warning("%s", message, extra={"fields": {"event": event, **fields, "message": message}})


def log_job_event(event: JobEvent) -> None:
    """A listener for the hub. Tensor values and source text stay out of the log."""
    job, fields = event.job, dict[str, object]()
    if event.worker is not None:
        hello = event.worker.hello
        fields = {"rank": hello.rank, "host": hello.host, "pid": hello.pid}
    elif (finding := event.finding) is not None:
        rank = finding.rank if finding.HasField("rank") else None
        step = finding.step if finding.HasField("step") else None
        fields = {"kind": finding.kind, "rank": rank, "step": step, "subject": finding.subject}
    log_event(event.kind, **{"job": job.name, "step": job.step, **fields})


@contextmanager
def server_log(file: str | None, *, to_stderr: bool) -> Iterator[None]:
    """Log to `file`, or else to stderr. With neither, Python prints warnings alone, as text."""
    if file is None and not to_stderr:
        yield
        return
    handler = _JsonLines(os.dup(2) if file is None else _open(file))
    # The root logger also hears gRPC and asyncio, which would otherwise print plain tracebacks.
    root, level = logging.getLogger(), _logger.level
    root.addHandler(handler)
    _logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        _logger.setLevel(level)
        root.removeHandler(handler)
        handler.finish()


def _open(file: str) -> int:
    try:
        return os.open(os.path.expanduser(file), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    except OSError as error:
        raise StepgateError(
            f"Cannot write the log to {quoted(file, 200)}: {error.strerror}. Check --log-file."
        ) from None


class _JsonLines(logging.Handler):
    """A full pipe or disk must not stall the event loop, so lines are dropped, and counted."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._dropped = 0
        self._thread = threading.Thread(target=self._write, args=[descriptor], daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= MAX_WAITING_LINES:
            self._dropped += 1
            return
        when = datetime.fromtimestamp(record.created, timezone.utc).isoformat(
            timespec="milliseconds"
        )
        entry: dict[str, object] = {"time": when, "level": record.levelname.lower()}
        entry |= getattr(record, "fields", {"event": "message", "message": record.getMessage()})
        if record.exc_info:
            entry["traceback"] = logging.Formatter().formatException(record.exc_info)
        if self._dropped:
            entry["dropped"], self._dropped = self._dropped, 0
        self._lines.put(f"{json.dumps(entry, default=str)}\n".encode())

    def finish(self) -> None:
        self._lines.put(b"")
        self._thread.join(FLUSH_SECONDS)

    def _write(self, descriptor: int) -> None:
        while line := self._lines.get():
            with suppress(OSError):
                while line:
                    line = line[os.write(descriptor, line) :]
        os.close(descriptor)
