"""The table of step summaries, as its writer keeps it: few rows, and thinned when too large."""

import sqlite3
from collections import defaultdict
from collections.abc import Sequence

from stepgate_common.errors import StepgateError
from stepgate_common.findings import marked_steps
from stepgate_common.recording.compaction import joined, thinned
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.worker_pb2 import Summary

ROW_BYTES = 64
JOINED_ROWS, _JOINED_BYTES, _JOINS_AT_ONCE = 256, 2**20, 8
_THINNED_AT_ONCE = 2**23
_DROPPED_AT_ONCE = 16
_OF_RANK = "job = ? AND attempt = ? AND rank = ?"

Owner = tuple[int, int, int]
"""A job, an attempt and a rank."""


class SummaryTable:
    """Its methods are called inside the writer's transactions."""

    def __init__(self, db: sqlite3.Connection, share: int) -> None:
        """`share` is the size to which thinning should be able to bring it."""
        self._db, self._share = db, share
        self._recent: dict[Owner, list[tuple[int, int]]] = defaultdict(list)
        """The id and the size of each row that has yet to be joined."""
        total = f"SELECT total(length(summary) + {ROW_BYTES}) FROM summaries"
        self.bytes = int(db.execute(total).fetchone()[0])

    def add(self, rows: Sequence[tuple[Owner, int, bytes]]) -> None:
        """Add (owner, number of steps, summary) rows."""
        for (job, attempt, rank), steps, data in rows:
            values = job, rank, steps, data, attempt
            added = self._db.execute("INSERT INTO summaries VALUES (NULL, ?, ?, ?, ?, ?)", values)
            self._recent[job, attempt, rank].append((added.lastrowid or 0, len(data)))
            self.bytes += len(data) + ROW_BYTES

    def join_small_rows(self) -> None:
        due = [
            owner
            for owner, rows in self._recent.items()
            if len(rows) >= JOINED_ROWS or sum(size for _, size in rows) > _JOINED_BYTES
        ]
        for owner in due[:_JOINS_AT_ONCE]:
            recent = self._recent.pop(owner)
            if rows := self._read(owner, recent[0][0], recent[-1][0]):
                whole = joined(Summary.FromString(data) for _, _, data in rows)
                self._replace(owner, rows, whole.SerializeToString())

    def thin(self) -> int | None:
        """Thin the older steps of the ranks that take most. Return how many; None for no gain."""
        sizes = self._db.execute(
            f"""SELECT job, attempt, rank, total(length(summary) + {ROW_BYTES}) AS size
            FROM summaries GROUP BY job, attempt, rank ORDER BY size DESC"""
        ).fetchall()
        before, steps = self.bytes, 0
        for *owner, size in sizes:
            allowance = self._share // (2 * len(sizes))
            if size <= allowance or before - self.bytes > self._share // 32:
                break
            steps += self._thin_older(tuple(owner), min(size // 2, _THINNED_AT_ONCE), allowance)
        return steps if self.bytes < before else None

    def drop_oldest(self, floor: int) -> int | None:
        """Leave at least `floor` bytes. Return how many steps went; None if no row could."""
        oldest = "SELECT id, steps, length(summary) FROM summaries ORDER BY id LIMIT ?"
        rows = self._db.execute(oldest, [_DROPPED_AT_ONCE]).fetchall()
        while rows and self.bytes - sum(size + ROW_BYTES for _, _, size in rows) < floor:
            rows.pop()
        if not rows:
            return None
        self._db.execute("DELETE FROM summaries WHERE id <= ?", [rows[-1][0]])
        self.bytes -= sum(size + ROW_BYTES for _, _, size in rows)
        return sum(steps for _, steps, _ in rows)

    def _thin_older(self, owner: Owner, wanted: int, allowance: int) -> int:
        """The first row may be thinned already, so the others make up the `wanted` bytes."""
        listed = f"SELECT id, length(summary) FROM summaries WHERE {_OF_RANK} ORDER BY id"
        (first, _), *later = self._db.execute(listed, owner).fetchall()
        last = first
        for number, size in later:
            if wanted > 0:
                last, wanted = number, wanted - size - ROW_BYTES
        rows = self._read(owner, first, last)
        found = self._db.execute(
            "SELECT finding FROM findings WHERE job = ? ORDER BY rowid", owner[:1]
        )
        marks = marked_steps(Finding.FromString(data) for (data,) in found)
        summaries = (Summary.FromString(data) for _, _, data in rows)
        try:
            data = thinned(summaries, allowance, marks).SerializeToString()
        except StepgateError:
            return 0
        if len(data) >= sum(len(old) for _, _, old in rows):
            return 0
        self._recent[owner] = [row for row in self._recent[owner] if row[0] > last]
        self._replace(owner, [(number, 0, old) for number, _, old in rows], data)
        return sum(steps for _, steps, _ in rows)

    def _read(self, owner: Owner, first: int, last: int) -> list[tuple[int, int, bytes]]:
        query = f"""SELECT id, steps, summary FROM summaries
            WHERE {_OF_RANK} AND id BETWEEN ? AND ? ORDER BY id"""
        return self._db.execute(query, [*owner, first, last]).fetchall()

    def _replace(self, owner: Owner, rows: Sequence[tuple[int, int, bytes]], data: bytes) -> None:
        (job, attempt, rank), first, last = owner, rows[0][0], rows[-1][0]
        gone = f"DELETE FROM summaries WHERE {_OF_RANK} AND id BETWEEN ? AND ?"
        self._db.execute(gone, [*owner, first, last])
        values = last, job, rank, sum(steps for _, steps, _ in rows), data, attempt
        self._db.execute("INSERT INTO summaries VALUES (?, ?, ?, ?, ?, ?)", values)
        self.bytes += len(data) + ROW_BYTES - sum(len(old) + ROW_BYTES for _, _, old in rows)
