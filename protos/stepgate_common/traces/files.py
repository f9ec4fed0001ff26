"""A trace's folder, which has one file for each step of each rank, and the steps asked for."""

import re
from pathlib import Path
from typing import NamedTuple

from stepgate_common.errors import StepgateError, quoted

VERSION = 1
FOLDER_VARIABLE, STEPS_VARIABLE = "STEPGATE_TRACE_DIR", "STEPGATE_TRACE_STEPS"
DEFAULT_STEPS = 5
MAX_STEPS = 1000
MAX_TENSORS = 1_000_000
"""In one step of one rank. Past this, only gradients and weights are added."""
_NAME = re.compile(r"step-(\d{1,16})\.rank-(\d{1,7})\.trace")


class StepRange(NamedTuple):
    """From `start` up to, but not including, `stop`."""

    start: int = 0
    stop: int = DEFAULT_STEPS
    relative: bool = True
    """Whether it counts from the job's first step, which after a resume is not 0."""


def parse_steps(text: str) -> StepRange:
    """Read `A:B`, `:B` or `A:`; nothing is the job's first few."""
    if not text.strip():
        return StepRange()
    found = re.fullmatch(r"\s*(\d{0,15})\s*:\s*(\d{0,15})\s*", text.replace("_", ""), re.ASCII)
    if found is None:
        raise StepgateError(
            f"Cannot read the steps {quoted(text)}. Give FIRST:END, such as 100:105 for steps "
            "100 to 104, or 7:8 for step 7 alone."
        )
    start = int(found[1] or 0)
    stop = int(found[2] or start + DEFAULT_STEPS)
    if not 0 < stop - start <= MAX_STEPS:
        raise StepgateError(
            f"The steps {start}:{stop} leave out their end, and must be 1 to {MAX_STEPS:,} steps. "
            f"For step {start} alone, give {start}:{start + 1}."
        )
    return StepRange(start, stop, relative=False)


def file_of(folder: Path, step: int, rank: int) -> Path:
    return folder / f"step-{step:06d}.rank-{rank}.trace"


def files_in(folder: Path) -> dict[int, dict[int, Path]]:
    """Return a folder's trace files by step and rank, both in order."""
    names = ((_NAME.fullmatch(path.name), path) for path in folder.iterdir())
    found: dict[int, dict[int, Path]] = {}
    for step, rank, path in sorted((int(m[1]), int(m[2]), path) for m, path in names if m):
        found.setdefault(step, {})[rank] = path
    return found
