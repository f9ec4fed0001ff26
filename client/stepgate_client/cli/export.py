"""`stepgate export`: a recording's curves, for other programs."""

from __future__ import annotations

from typing import Annotated

import typer

from stepgate_common.errors import StepgateError


def export(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The recording's folder.")],
    csv: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write every point here, one on each line.")
    ] = None,
    tensorboard: Annotated[
        str | None,
        typer.Option(metavar="LOGDIR", help="Write event files here, a run for each rank."),
    ] = None,
    job: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only the jobs of this name.")
    ] = None,
    rank: Annotated[int | None, typer.Option(metavar="N", min=0, help="Only this rank.")] = None,
) -> None:
    """Write a recording's curves as CSV, or as event files for TensorBoard."""
    if not (csv or tensorboard):
        raise StepgateError("Say where to: --csv FILE, --tensorboard LOGDIR, or both.")
    from contextlib import closing

    from stepgate_client.api import exporting
    from stepgate_common.recording.reader import RecordingReader

    with closing(RecordingReader(folder)) as recording:
        runs = exporting.runs_in(recording, job, rank)
        if csv:
            points = exporting.write_csv(recording, runs, csv)
            typer.echo(f"Wrote {points:,} points to {csv}", err=True)
        if tensorboard:
            points = exporting.write_events(recording, runs, tensorboard)
            typer.echo(f"Wrote {points:,} points to {tensorboard}", err=True)
