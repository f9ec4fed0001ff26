"""Event files as TensorBoard reads them: length-prefixed, checksummed `Event` records."""

import itertools
import os
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any, ClassVar

from typing_extensions import Self

from stepgate.graph.base import errors
from stepgate.graph.framework.graph import Graph
from stepgate.graph.train.checkpoint_state import StrPath
from stepgate_common.events import FILE_VERSION, Event, Summary, as_record, checksum

_file_numbers = itertools.count()


def summary_iterator(path: StrPath) -> Iterator[Any]:
    """Yield the events of a file. A last record that is still being written is left out."""
    with open(path, "rb") as file:
        while len(header := file.read(12)) == 12:
            length = int.from_bytes(header[:8], "little")
            intact = checksum(header[:8]) == header[8:]
            if intact and file.tell() + length + 4 > os.fstat(file.fileno()).st_size:
                return
            if not intact or checksum(data := file.read(length)) != file.read(4):
                raise errors.DataLossError.of(f"{path} is damaged, or is not an event file.")
            yield Event.FromString(data)


class FileWriter:
    """Appends summaries to a new event file in `logdir`. Each is written through at once."""

    def __init__(
        self,
        logdir: StrPath,
        graph: Graph | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        graph_def: Any = None,
        filename_suffix: str | None = None,
    ) -> None:
        self._logdir = os.fspath(logdir)
        os.makedirs(self._logdir, exist_ok=True)
        parts = (int(time.time()), socket.gethostname(), os.getpid(), next(_file_numbers))
        name = "events.out.tfevents.{}.{}.{}.{:06d}".format(*parts) + (filename_suffix or "")
        self._path = os.path.join(self._logdir, name)
        self._lock = threading.Lock()
        self.add_event(Event(wall_time=time.time(), file_version=FILE_VERSION))
        if graph or graph_def:
            self.add_graph(graph or graph_def)

    def get_logdir(self) -> str:
        return self._logdir

    def add_event(self, event: Any) -> None:
        with self._lock, open(self._path, "ab") as file:
            file.write(as_record(event))

    def _add(self, step: Any, **what: Any) -> None:
        self.add_event(Event(wall_time=time.time(), step=0 if step is None else int(step), **what))

    def add_summary(self, summary: Any, global_step: Any = None) -> None:
        """Add a `tf.Summary`, or the bytes that a summary op gave."""
        parsed = Summary.FromString(summary) if isinstance(summary, bytes) else summary
        self._add(global_step, summary=parsed)

    def add_graph(self, graph: Any, global_step: Any = None, graph_def: Any = None) -> None:
        """Add the outline of a graph, or what `as_graph_def` gave."""
        outline = graph.as_graph_def() if isinstance(graph, Graph) else graph or graph_def
        self._add(global_step, graph_def=outline.SerializeToString())

    def flush(self) -> None:
        """Nothing is ever buffered."""

    def close(self) -> None:
        """No file stays open between writes."""

    def reopen(self) -> None:
        """A closed writer can still write."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class FileWriterCache:
    """One writer for each directory, shared by the hooks that write there."""

    _writers: ClassVar[dict[str, FileWriter]] = {}

    @classmethod
    def get(cls, logdir: StrPath) -> FileWriter:
        key = os.path.abspath(logdir)
        if key not in cls._writers or not os.path.exists(cls._writers[key]._path):
            cls._writers[key] = FileWriter(key)
        return cls._writers[key]

    @classmethod
    def clear(cls) -> None:
        cls._writers.clear()
