"""Write a recording within a size budget. Each call is one transaction: whole, or not at all."""

import gzip
import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum

from stepgate_common.errors import RecordingError
from stepgate_common.recording.database import connect, explaining, file_in, pragma, upgrade
from stepgate_common.recording.summary_table import ROW_BYTES, SummaryTable
from stepgate_common.transport.messages import copy_of
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.inspect_pb2 import Snapshot
from stepgate_protos.v1.worker_pb2 import Hello, Status, Summary

DEFAULT_BYTES = 2**30
MIN_BYTES = 2**20
MAX_STORED_SUMMARY_BYTES = 2**28
"""Whatever the budget, steps are thinned past this, so that a recording opens quickly."""
THINNED = "steps in full detail"
STEPS, STOPS, EVIDENCE, JOBS = "step summaries", "stops", "stops at findings", "jobs"
# Shares of the budget. What lies above the file's share is for SQLite's journal, and what lies
# between that and the contents' share is kept for findings.
_FILE_SHARE, _CONTENT_SHARE, _SUMMARY_SHARE = 0.9, 0.8, 0.25
_HELLOS_SOUGHT = 16
_KEPT_BYTES = f"""SELECT
    (SELECT total(length(snapshot) + (
        SELECT total(length(name) + length(npy) + {ROW_BYTES}) FROM tensors WHERE run = runs.id))
     FROM runs WHERE stop IN (SELECT id FROM stops WHERE evidence))
    + (SELECT total(length(finding)) FROM findings)
    + (SELECT total(length(hello) + length(status)) FROM workers)"""
"""The size of what no stop may take the place of, apart from the steps."""


class _Priority(IntEnum):
    """What a write may drop. Each may also drop what those before it may."""

    ORDINARY = 0
    """Steps above their share, and ordinary stops."""
    STEPS = 1
    """Any steps."""
    FINDINGS = 2
    """Stops at findings."""


class RecordingWriter:
    """Adds to the recording in a folder. It raises RecordingError, and is for one thread at a time.

    Steps have a share of the budget. To make room it thins those above their share, and then drops
    the oldest ordinary stops. Only for newer steps or a finding do steps go below their share, and
    only for a finding do the latest stops at findings go. A stop that would not fit beside that
    share and what must stay is refused before anything is dropped.

    It never drops a finding, unless it is `rolling`: such a recording is never emptied by its
    owner, so its oldest stops, then its oldest steps and jobs, make way for anything new.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        max_bytes: int = DEFAULT_BYTES,
        *,
        rolling: bool = False,
    ) -> None:
        self.file = file_in(folder)
        self.max_bytes = max_bytes
        self._content_bytes = max_bytes * _CONTENT_SHARE
        self._summary_share = int(max_bytes * _SUMMARY_SHARE)
        self._rolling = rolling
        self._own_jobs: set[int] = set()
        if max_bytes < MIN_BYTES:
            raise RecordingError(
                f"A recording needs at least {MIN_BYTES >> 20} MiB. Allow it more."
            )
        self._db = connect(self.file, create=True, private=rolling)
        with explaining(self.file):
            self._page = pragma(self._db, "page_size")
            pages = int(max_bytes * _FILE_SHARE) // self._page
            if pragma(self._db, "page_count") > pages:
                self._db.close()
                raise RecordingError(
                    f"The recording {self.file} is already larger than its budget. "
                    "Raise --dir-size, or name another folder."
                )
            upgrade(self._db)
            self._db.execute(f"PRAGMA max_page_count = {pages}")
            # Or the journal holds all that is dropped.
            self._db.execute("PRAGMA secure_delete = OFF")
            self._summaries = SummaryTable(self._db, self._summary_share)

    def close(self) -> None:
        self._db.close()

    def add_job(self, name: str) -> int:
        with self._writing(len(name)):
            job = self._db.execute("INSERT INTO jobs (name) VALUES (?)", [name]).lastrowid or 0
        self._own_jobs.add(job)
        return job

    def resume_job(self, hellos: Sequence[Hello]) -> tuple[int, int] | None:
        """Take over another writer's job that these processes were in, or are a restart of.

        Return the job, and the attempt that they belong to.
        """
        sought = hellos[:_HELLOS_SOUGHT]
        marks = [(_process_mark(hello), hello.program, 0) for hello in sought]
        marks += [(name, hello.program, 1) for hello in sought[:1] for name in hello.restarts]
        query = """SELECT job, attempt, hello FROM workers JOIN jobs ON job = jobs.id
            WHERE instr(hello, ?) ORDER BY job DESC"""
        with explaining(self.file):
            for mark, program, later in marks:
                for job, attempt, data in self._db.execute(query, [mark.encode()]).fetchall():
                    known = Hello.FromString(data)
                    same = mark in (known.launchers if later else [known.incarnation])
                    if same and known.program == program and job not in self._own_jobs:
                        self._own_jobs.add(job)
                        return job, attempt + later
        return None

    def set_workers(
        self, job: int, workers: Sequence[tuple[Hello, Status]], attempt: int = 0
    ) -> None:
        rows = []
        for hello, status in workers:
            public = copy_of(hello)
            public.incarnation = _process_mark(hello)
            public.ClearField("directive")
            rows.append((job, hello.rank, public.SerializeToString(), status.SerializeToString()))
        with self._writing(0):
            self._db.executemany("INSERT OR REPLACE INTO workers VALUES (?, ?, ?, ?)", rows)
            self._db.execute("UPDATE jobs SET attempt = ? WHERE id = ?", [attempt, job])

    def set_findings(self, job: int, findings: Sequence[Finding]) -> None:
        rows = [(job, finding.SerializeToString()) for finding in findings]
        with self._writing(sum(len(data) for _, data in rows), _Priority.FINDINGS):
            self._db.execute("DELETE FROM findings WHERE job = ?", [job])
            self._db.executemany("INSERT INTO findings VALUES (?, ?)", rows)

    def add_summaries(self, summaries: Sequence[tuple[int, int, int, Summary]]) -> None:
        """Add (job, attempt, rank, summary) rows."""
        rows = [
            ((job, n, rank), len(s.steps), s.SerializeToString()) for job, n, rank, s in summaries
        ]
        size = sum(len(data) + ROW_BYTES for _, _, data in rows)
        with self._writing(size, _Priority.STEPS) as room:
            if room:
                self._summaries.add(rows)
            else:
                self._count(STEPS, sum(steps for _, steps, _ in rows))
        with self._writing(0):
            self._summaries.join_small_rows()
            if self._summaries.bytes > MAX_STORED_SUMMARY_BYTES:
                self._drop_summaries(floor=0)

    def add_stop(
        self,
        job: int,
        runs: Sequence[tuple[int, Status, Snapshot]],
        *,
        evidence: bool,
        attempt: int = 0,
    ) -> int | None:
        """Add a stop's (rank, status, snapshot) runs. Return its id, or None if too large."""
        packed = [(rank, status, *_split(snapshot)) for rank, status, snapshot in runs]
        size = sum(
            len(rest) + sum(len(name) + len(npy) + ROW_BYTES for name, npy in values)
            for _, _, rest, values in packed
        )
        with explaining(self.file):
            fits = self._rolling or self._stop_can_fit(size)
        if not fits:
            self.note_dropped(EVIDENCE if evidence else STOPS, 1)
            return None
        with self._writing(size) as room:
            if not room:
                self._count(EVIDENCE if evidence else STOPS, 1)
                return None
            row = [job, time.time(), evidence, attempt]
            stop = self._db.execute("INSERT INTO stops VALUES (NULL, ?, ?, ?, ?)", row).lastrowid
            for rank, status, rest, values in packed:
                fields = [stop, rank, status.SerializeToString(), rest]
                run = self._db.execute("INSERT INTO runs VALUES (NULL, ?, ?, ?, ?)", fields)
                tensors = ((run.lastrowid, name, npy) for name, npy in values)
                self._db.executemany("INSERT INTO tensors VALUES (?, ?, ?)", tensors)
            return stop

    def note_dropped(self, what: str, count: int) -> None:
        with self._writing(0):
            self._count(what, count)

    def oldest_stop(self) -> int:
        """Return the id of the oldest ordinary stop that is still here, or 0."""
        with explaining(self.file):
            return self._number("SELECT min(id) FROM stops WHERE NOT evidence")

    def _stop_can_fit(self, size: int) -> bool:
        """The steps' share is set aside even while they are fewer, since more are to come."""
        left = self._content_bytes - size - min(self._summary_share, MAX_STORED_SUMMARY_BYTES)
        return self._used() <= left or self._number(_KEPT_BYTES) <= left

    @contextmanager
    def _writing(self, size: int, priority: _Priority = _Priority.ORDINARY) -> Iterator[bool]:
        """Make room, then yield in a transaction whether `size` more bytes fit."""
        with explaining(self.file):
            limit = self._content_bytes
            room = size <= limit
            while room and self._used() + size > limit:
                with self._db:  # Pages that one transaction frees are cheap only for the next.
                    room = self._drop_something(priority)
            with self._db:
                yield room

    def _used(self) -> int:
        return (pragma(self._db, "page_count") - pragma(self._db, "freelist_count")) * self._page

    def _drop_something(self, priority: _Priority) -> bool:
        if self._summaries.bytes > self._summary_share:
            floor = self._summary_share if priority is _Priority.ORDINARY else 0
            if self._drop_summaries(floor=floor):
                return True
        if self._rolling:
            return self._drop_oldest()
        return (
            self._drop_stop("min", evidence=False)
            or (priority >= _Priority.STEPS and self._drop_summaries(floor=0))
            or (priority >= _Priority.FINDINGS and self._drop_stop("max", evidence=True))
        )

    def _drop_oldest(self) -> bool:
        if self._drop_stop("min", evidence=False) or self._drop_stop("min", evidence=True):
            return True
        if self._drop_summaries(floor=0):
            return True
        # The job's own row stays, or its number could pass to another.
        oldest = "SELECT min(job) FROM workers WHERE job < (SELECT max(id) FROM jobs)"
        job = self._number(oldest)
        for table in ("findings", "workers"):
            self._db.execute(f"DELETE FROM {table} WHERE job = ?", [job])
        self._count(JOBS, bool(job))
        return bool(job)

    def _drop_stop(self, which: str, *, evidence: bool) -> bool:
        chosen = f"SELECT {which}(id) FROM stops WHERE evidence = ?"
        gone = self._db.execute(f"DELETE FROM stops WHERE id = ({chosen})", [evidence]).rowcount
        self._count(EVIDENCE if evidence else STOPS, gone)
        return gone > 0

    def _drop_summaries(self, *, floor: int) -> bool:
        """Thin them if that makes room, and otherwise drop the oldest, down to `floor` bytes."""
        what, steps = THINNED, self._summaries.thin()
        if steps is None:
            what, steps = STEPS, self._summaries.drop_oldest(floor)
        self._count(what, steps or 0)
        return steps is not None

    def _count(self, what: str, count: int) -> None:
        if count:
            add = "ON CONFLICT (what) DO UPDATE SET count = count + excluded.count"
            self._db.execute(f"INSERT INTO dropped VALUES (?, ?) {add}", [what, count])

    def _number(self, query: str) -> int:
        return int(self._db.execute(query).fetchone()[0] or 0)


def _process_mark(hello: Hello) -> str:
    """An incarnation is a secret. This names the same process, and opens nothing."""
    return hashlib.sha256(hello.incarnation.encode()).hexdigest()[:32]


def _split(snapshot: Snapshot) -> tuple[bytes, list[tuple[str, bytes]]]:
    """Take the values out of a snapshot, so that each can be read alone, and compress the rest."""
    values = [(tensor.stats.name, tensor.npy) for tensor in snapshot.tensors if tensor.npy]
    for tensor in snapshot.tensors:
        tensor.ClearField("npy")
    return gzip.compress(snapshot.SerializeToString(), compresslevel=1, mtime=0), values
