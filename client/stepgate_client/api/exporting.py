"""Write a recording's curves as CSV and as TensorBoard's event files."""

from __future__ import annotations

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stepgate_client.api.files import replacing
from stepgate_common.errors import StepgateError
from stepgate_common.events import FILE_VERSION, Event, as_record
from stepgate_common.history.layers import figures_by_weight
from stepgate_common.history.run import curves_in
from stepgate_common.recording.reader import RecordingReader

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class RecordedRank(NamedTuple):
    job: int
    name: str
    """The job's, numbered if an earlier one has it."""
    attempt: int
    rank: int


def runs_in(recording: RecordingReader, job: str | None, rank: int | None) -> list[RecordedRank]:
    runs, names = [], list[str]()
    for number, name in recording.jobs().items():
        names.append(name)
        unique = name + f"#{names.count(name)}" * (names.count(name) > 1)
        for hello, _ in recording.workers(number) if job in (None, name, unique) else ():
            attempts = recording.attempts(number, hello.rank) if rank in (None, hello.rank) else ()
            runs += [RecordedRank(number, unique, attempt, hello.rank) for attempt in attempts]
    if not runs:
        which = "" if job is None and rank is None else " of that job and rank"
        raise StepgateError(
            f"The recording has no steps{which}. `stepgate open` shows what it has."
        )
    return runs


def _steps(recording: RecordingReader, run: RecordedRank) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield each step's values by name. A step that was held comes twice, and is given once."""
    waiting: dict[int, dict[str, float]] = defaultdict(dict)
    for summary in recording.summaries(run.job, run.rank, run.attempt):
        for (name, statistic), steps, values in curves_in(summary):
            for step, value in zip(steps, values, strict=False):
                waiting[step][f"{name}/{statistic}" if statistic else name] = value
        for sample in summary.layers:
            for weight, figures in figures_by_weight(sample).items():
                waiting[sample.step].update({f"layers/{weight}/{k}": v for k, v in figures.items()})
        yield from ((step, waiting.pop(step)) for step in sorted(waiting)[:-2])
    yield from sorted(waiting.items())


def write_csv(recording: RecordingReader, runs: Sequence[RecordedRank], path: str) -> int:
    """Return how many points were written."""
    count = 0
    with replacing(path) as file:
        stream = io.TextIOWrapper(file, "utf-8", newline="")
        writer = csv.writer(stream)
        writer.writerow(["job", "attempt", "rank", "step", "name", "value"])
        for run in runs:
            for step, values in _steps(recording, run):
                head = _as_text(run.name), run.attempt, run.rank, step
                writer.writerows((*head, _as_text(k), f"{v:.7g}") for k, v in values.items())
                count += len(values)
        stream.detach()
    return count


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that begins as a formula does."""
    return f"'{name}" if name.lstrip(" ").startswith(_FORMULA_STARTS) else name


def write_events(recording: RecordingReader, runs: Sequence[RecordedRank], folder: str) -> int:
    """A recording has no clock times of steps, so an event's time is the sum of those before it."""
    count = 0
    for run in runs:
        name = re.sub(r"[^\w#-]+", "_", run.name)[:100] + f"-{run.job}"
        own = f"rank{run.rank}" + f"-attempt{run.attempt}" * bool(run.attempt)
        place = os.path.join(os.path.expanduser(folder), name, own)
        try:
            os.makedirs(place, exist_ok=True)
        except OSError as error:
            raise StepgateError(
                f"Cannot write to {folder}: {error.strerror}. Choose another folder."
            ) from None
        with replacing(os.path.join(place, "events.out.tfevents.0.stepgate")) as file:
            file.write(as_record(Event(file_version=FILE_VERSION)))
            seconds = 0.0
            for step, values in _steps(recording, run):
                seconds += values.get("step_time", 0.0)
                scalars = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
                file.write(
                    as_record(Event(wall_time=seconds, step=step, summary={"value": scalars}))
                )
                count += len(values)
    return count
