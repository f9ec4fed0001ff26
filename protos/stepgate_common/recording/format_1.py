"""Read the step summaries of format 1, which has one NaN for a NaN loss and for an unknown one."""

import sqlite3
from collections.abc import Iterable, Iterator

from stepgate_protos.v1.worker_pb2 import Summary


def with_nan_steps(summaries: Iterable[Summary]) -> Iterator[Summary]:
    """Mark the NaNs in one rank's summaries. After a known loss, a NaN is taken to be real."""
    known = False
    for summary in summaries:
        summary.ClearField("nan_steps")
        for step, loss in zip(summary.steps, summary.losses, strict=False):
            if known and loss != loss:
                summary.nan_steps.append(step)
            known |= loss == loss
        yield summary


def store_nan_steps(db: sqlite3.Connection) -> None:
    """Write the marks into the rows, which an upgraded file cannot tell from later ones."""
    listed = "SELECT id FROM summaries WHERE job = ? AND rank = ? ORDER BY id"
    one = "SELECT summary FROM summaries WHERE id = ?"
    for owner in db.execute("SELECT DISTINCT job, rank FROM summaries").fetchall():
        rows = db.execute(listed, owner).fetchall()
        stored = (Summary.FromString(db.execute(one, row).fetchone()[0]) for row in rows)
        for (row,), summary in zip(rows, with_nan_steps(stored), strict=True):
            if summary.nan_steps:
                values = summary.SerializeToString(), row
                db.execute("UPDATE summaries SET summary = ? WHERE id = ?", values)
