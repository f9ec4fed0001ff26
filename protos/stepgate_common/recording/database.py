"""The recording's one SQLite file: its schema, its version, and how it is opened.

Names from workers are only ever values in rows. Messages are stepgate.v1 protobufs, whose field
numbers are never reused, and tensors are .npy files without pickle.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from google.protobuf.message import DecodeError

from stepgate_common.errors import RecordingError
from stepgate_common.recording.format_1 import store_nan_steps

FILE_NAME = "recording.db"
FORMAT_VERSION = 2
BUSY_SECONDS = 10.0
_APPLICATION_ID = 0x53544750
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS jobs (id INTEGER PRIMARY KEY, name TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS workers (
    job INTEGER NOT NULL, rank INTEGER NOT NULL, hello BLOB NOT NULL, status BLOB NOT NULL,
    PRIMARY KEY (job, rank));
CREATE TABLE IF NOT EXISTS findings (job INTEGER NOT NULL, finding BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS summaries (
    id INTEGER PRIMARY KEY, job INTEGER NOT NULL, rank INTEGER NOT NULL, steps INTEGER NOT NULL,
    summary BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS summaries_by_worker ON summaries (job, rank);
CREATE TABLE IF NOT EXISTS stops (
    id INTEGER PRIMARY KEY AUTOINCREMENT, job INTEGER NOT NULL, time REAL NOT NULL,
    evidence INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS runs (
    id INTEGER PRIMARY KEY, stop INTEGER NOT NULL REFERENCES stops ON DELETE CASCADE,
    rank INTEGER NOT NULL, status BLOB NOT NULL, snapshot BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS runs_by_stop ON runs (stop);
CREATE TABLE IF NOT EXISTS tensors (
    run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE, name TEXT NOT NULL, npy BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS tensors_by_run ON tensors (run);
CREATE TABLE IF NOT EXISTS dropped (what TEXT PRIMARY KEY, count INTEGER NOT NULL);
PRAGMA application_id = {_APPLICATION_ID};
COMMIT;
"""
"""Format 1. A writer brings it up to date by `_UPGRADES`, and a reader takes it as it is."""


def _upgrade_to_2(connection: sqlite3.Connection) -> None:
    for table in ("jobs", "summaries", "stops"):
        connection.execute(f"ALTER TABLE {table} ADD COLUMN attempt INTEGER NOT NULL DEFAULT 0")
    store_nan_steps(connection)


_UPGRADES = {2: _upgrade_to_2}


def file_in(folder: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(folder))
    return path if path.name == FILE_NAME else path / FILE_NAME


@contextmanager
def explaining(file: Path) -> Iterator[None]:
    """Turn what a damaged file or a failing disk raises into words."""
    try:
        yield
    except (sqlite3.OperationalError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RecordingError(
            f"Cannot use the recording {file}: {reason}. Check the folder and its disk."
        ) from None
    except RecordingError:
        raise
    except (sqlite3.Error, DecodeError, ValueError, TypeError, EOFError) as error:
        raise RecordingError(
            f"The recording {file} is damaged ({error}). Restore it from a copy, or record again."
        ) from None


def connect(file: Path, *, create: bool, private: bool = False) -> sqlite3.Connection:
    """Open a recording, checking that it is ours and not from a later release."""
    with explaining(file):
        if create:
            file.parent.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)
            os.close(os.open(file, os.O_CREAT | os.O_WRONLY, 0o600))
        elif not file.is_file():
            raise RecordingError(
                f"There is no recording in {file.parent}. `stepgate serve --dir DIR` makes one."
            )
        # Even a reader asks to write, since it may have to roll back after a killed writer.
        uri = f"{file.resolve().as_uri()}?mode=rw"
        connection = sqlite3.connect(uri, BUSY_SECONDS, uri=True, check_same_thread=False)
        try:
            connection.execute("PRAGMA trusted_schema = OFF")
            connection.execute("PRAGMA foreign_keys = ON")
            if create and not pragma(connection, "page_count"):
                connection.executescript(_SCHEMA)
            _check_version(connection, file)
        except BaseException:
            connection.close()
            raise
        return connection


def upgrade(connection: sqlite3.Connection) -> None:
    """Bring a recording to the present format, in one transaction."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        for version in range(max(1, pragma(connection, "user_version")) + 1, FORMAT_VERSION + 1):
            _UPGRADES[version](connection)
            connection.execute(f"PRAGMA user_version = {version}")


def pragma(connection: sqlite3.Connection, name: str) -> int:
    return int(connection.execute(f"PRAGMA {name}").fetchone()[0])


def _check_version(connection: sqlite3.Connection, file: Path) -> None:
    if pragma(connection, "application_id") != _APPLICATION_ID:
        raise RecordingError(f"{file} is not a Stepgate recording. Name another folder.")
    if (version := pragma(connection, "user_version")) > FORMAT_VERSION:
        raise RecordingError(
            f"The recording {file} has format {version}, and this Stepgate reads up to "
            f"{FORMAT_VERSION}. Upgrade Stepgate."
        )
