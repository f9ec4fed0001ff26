"""Read a recording. A run comes back as a frame, so that it answers like a live worker."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from stepgate_common.errors import NoValueError, RecordingError
from stepgate_common.frame import Array, Frame, Node
from stepgate_common.inspection.inspector import Inspector
from stepgate_common.inspection.nodes import NodeIndex
from stepgate_common.recording.database import connect, explaining, file_in, pragma
from stepgate_common.recording.format_1 import with_nan_steps
from stepgate_common.tensors.codec import load_npy
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.inspect_pb2 import Snapshot
from stepgate_protos.v1.tensor_pb2 import TensorStats
from stepgate_protos.v1.worker_pb2 import Hello, Status, Summary

MAX_SNAPSHOT_BYTES = 2**28
_SUMMARIES_AT_ONCE = 512


class RecordedRun(NamedTuple):
    id: int
    status: Status


class RecordedStop(NamedTuple):
    id: int
    time: float
    evidence: bool
    """Whether it shows a finding."""
    runs: Mapping[int, RecordedRun]
    """By rank, the one that caused the stop first."""
    attempt: int


class RecordingReader:
    """The recording in a folder. Every method raises RecordingError if it is damaged."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.file = file_in(folder)
        self._db = connect(self.file, create=False)
        with explaining(self.file):
            self._is_format_1 = pragma(self._db, "user_version") < 2
        self._attempt = "0" if self._is_format_1 else "attempt"

    def close(self) -> None:
        self._db.close()

    def jobs(self) -> dict[int, str]:
        return {job: str(name) for job, name in self._rows("SELECT id, name FROM jobs ORDER BY id")}

    def last_attempt(self, job: int) -> int:
        with explaining(self.file):
            return int(self._one(f"SELECT {self._attempt} FROM jobs WHERE id = ?", job))

    def has(self, job: int) -> bool:
        """Whether anything is left of a job."""
        return bool(self._rows("SELECT 1 FROM workers WHERE job = ? LIMIT 1", job))

    def workers(self, job: int) -> list[tuple[Hello, Status]]:
        rows = self._rows("SELECT hello, status FROM workers WHERE job = ? ORDER BY rank", job)
        with explaining(self.file):
            return [(Hello.FromString(hello), Status.FromString(status)) for hello, status in rows]

    def findings(self, job: int) -> list[Finding]:
        rows = self._rows("SELECT finding FROM findings WHERE job = ? ORDER BY rowid", job)
        with explaining(self.file):
            return [Finding.FromString(data) for (data,) in rows]

    def attempts(self, job: int, rank: int) -> list[int]:
        """Return those in which a rank's steps were recorded."""
        query = f"SELECT DISTINCT {self._attempt} FROM summaries WHERE job = ? AND rank = ?"
        with explaining(self.file):
            return sorted(int(attempt) for (attempt,) in self._rows(query, job, rank))

    def summaries(self, job: int, rank: int, attempt: int) -> Iterator[Summary]:
        """Yield a rank's steps in batches, oldest first."""
        stored = self._summaries(job, rank, attempt)
        return with_nan_steps(stored) if self._is_format_1 else stored

    def _summaries(self, job: int, rank: int, attempt: int) -> Iterator[Summary]:
        """A few at a time, since an open query would keep a server from writing."""
        query = f"""SELECT id, summary FROM summaries WHERE job = ? AND rank = ?
            AND {self._attempt} = ? AND id > ? ORDER BY id LIMIT {_SUMMARIES_AT_ONCE}"""
        last = 0
        while rows := self._rows(query, job, rank, attempt, last):
            with explaining(self.file):
                last, found = rows[-1][0], [Summary.FromString(data) for _, data in rows]
            yield from found

    def stops(self, job: int) -> list[RecordedStop]:
        stops: dict[int, tuple[float, bool, dict[int, RecordedRun], int]] = {}
        query = f"""SELECT stop, time, evidence, {self._attempt}, rank, runs.id, status
            FROM stops JOIN runs ON stop = stops.id WHERE job = ? ORDER BY stop, runs.id"""
        with explaining(self.file):
            for stop, time, evidence, attempt, rank, run, status in self._rows(query, job):
                runs = stops.setdefault(stop, (float(time), bool(evidence), {}, int(attempt)))[2]
                runs[int(rank)] = RecordedRun(run, Status.FromString(status))
        return [RecordedStop(stop, *rest) for stop, rest in stops.items()]

    def dropped(self) -> dict[str, int]:
        """Say what was left out to stay within the budget, or because writing failed."""
        with explaining(self.file):
            return {str(what): int(n) for what, n in self._rows("SELECT what, count FROM dropped")}

    def inspect(self, run: RecordedRun) -> "StoredInspector":
        data = self._one("SELECT snapshot FROM runs WHERE id = ?", run.id)
        with explaining(self.file):
            try:
                with gzip.GzipFile(fileobj=io.BytesIO(data)) as packed:
                    snapshot = Snapshot.FromString(packed.read(MAX_SNAPSHOT_BYTES))
            except (gzip.BadGzipFile, zlib.error) as error:
                raise ValueError(error) from None
        return StoredInspector(StoredFrame(self, run.id, snapshot), run.status.position.step)

    def sizes(self, run: int) -> dict[str, int]:
        """Return the size in bytes of each value that a run kept."""
        return dict(self._rows("SELECT name, length(npy) FROM tensors WHERE run = ?", run))

    def value(self, run: int, name: str) -> Array:
        data = self._one("SELECT npy FROM tensors WHERE run = ? AND name = ?", run, name)
        with explaining(self.file):
            return load_npy(io.BytesIO(data))

    def _rows(self, query: str, *values: object) -> list[Any]:
        with explaining(self.file):
            return self._db.execute(query, values).fetchall()

    def _one(self, query: str, *values: object) -> Any:
        if not (rows := self._rows(query, *values)):
            raise RecordingError("That stop has since been dropped. Open the recording again.")
        return rows[0][0]


class StoredFrame(Frame):
    def __init__(self, recording: RecordingReader, run: int, snapshot: Snapshot) -> None:
        self._recording, self._run = recording, run
        self._index = NodeIndex.from_proto(snapshot.graph)
        self.info, self.replayed = self._index.info, snapshot.replayed
        self.sizes = recording.sizes(run)
        self.summaries = {tensor.stats.name: tensor.stats for tensor in snapshot.tensors}
        self.sources = {path: list(source.lines) for path, source in snapshot.sources.items()}

    def nodes(self) -> Sequence[Node]:
        return self._index.nodes

    def read(self, tensor: str) -> Array:
        if tensor in self.sizes:
            return self._recording.value(self._run, tensor)
        summarised = tensor in self.summaries
        raise NoValueError("too large to record" if summarised else "not recorded")

    def summary(self, tensor: str) -> TensorStats:
        if tensor not in self.summaries:
            raise NoValueError("not recorded")
        return self.summaries[tensor]

    def notes(self) -> Sequence[str]:
        large = len(self.summaries.keys() - self.sizes.keys())
        cut = [f"{large:,} of these were too large to record, and have only a summary."]
        return [*self._index.notes, *cut * bool(large)]


class StoredInspector(Inspector):
    """Answers from a recorded run, and the source files that were recorded with it."""

    frame: StoredFrame

    def __init__(self, frame: StoredFrame, step: int) -> None:
        sources = frame.sources
        super().__init__(frame, step, lambda path: sources.get(path, ()), stop_files=list(sources))
