"""The file that `--report` writes."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stepgate_client.api.comparison import Comparison
from stepgate_client.api.files import replacing
from stepgate_client.api.report import Examined, Report
from stepgate_client.render.findings_page import comparison_page, findings_page
from stepgate_common.errors import StepgateError

NOT_STARTED = "could not be started"


def write_report(path: str, report: Report | Comparison) -> None:
    """Writes the report whole, or leaves the file as it was. Its name chooses HTML or JSON."""
    if path.lower().endswith((".html", ".htm")):
        text = findings_page(report) if isinstance(report, Report) else comparison_page(report)
    else:
        text = json.dumps(report.as_json(), indent=2)
    with replacing(path) as file:
        file.write(f"{text}\n".encode())


@contextmanager
def failure_reported(path: str | None, outcome: str) -> Iterator[None]:
    if path is not None:
        refuse_unwritable(path)
    try:
        yield
    except StepgateError as error:
        write_failure(path, outcome, str(error))
        raise


def write_failure(path: str | None, outcome: str, *causes: str) -> None:
    """Without it, an earlier report would pass for this one."""
    if path is not None:
        write_report(path, Report(outcome, Examined(unseen=list(causes))))


def can_be_rewritten(path: str) -> bool:
    """A pipe or a device would get both reports."""
    path = os.path.expanduser(path)
    return os.path.isfile(path) or not os.path.exists(path)


def refuse_unwritable(path: str) -> None:
    """A typing slip should not come to light only after hours of training."""
    file = Path(os.path.realpath(os.path.expanduser(path)))
    place = file if os.path.exists(path) and not os.path.isfile(path) else file.parent
    if os.path.isdir(file) or not (os.path.exists(path) or os.path.isdir(place)):
        raise StepgateError(f"Cannot write the report {path}: name a file in a folder that exists.")
    if os.path.isdir(place) and not os.access(place, os.W_OK):
        raise StepgateError(f"Cannot write the report {path}: choose a folder that is writable.")
