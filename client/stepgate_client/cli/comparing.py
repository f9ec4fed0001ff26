"""`stepgate trace` and `stepgate compare`: find where two runs part."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from stepgate_client.cli._report import ReportFile
from stepgate_client.cli.run import JobCommand
from stepgate_common.errors import StepgateError

DIFFER, FAILED = 1, 2


def trace(
    command: JobCommand,
    folder: Annotated[str, typer.Option("--dir", metavar="DIR", help="Write the trace here.")],
    steps: Annotated[
        str,
        typer.Option(
            metavar="A:B",
            show_default=False,
            help="Trace from step A up to, but not including, B. By default the job's first 5.",
        ),
    ] = "",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a trace that is in the folder.")
    ] = False,
) -> None:
    """Record a summary of every op, weight and gradient of a few steps, for `stepgate compare`.

    After the last of them the job is ended, with status 0. The status is 2 if the job failed
    first, or made no step.
    """
    from stepgate_client.launch import tracing
    from stepgate_client.launch.messages import remark

    try:
        done = tracing.trace(command, folder, steps=steps, overwrite=overwrite)
    except StepgateError as error:
        remark(str(error))
        raise typer.Exit(FAILED) from None
    span = f"steps {done[0]} to {done[-1]}" if done[1:] else f"step {done[0]}"
    remark(f"traced {span} into {folder}. Compare it with another: stepgate compare DIR_A DIR_B")


def compare(
    first: Annotated[str, typer.Argument(metavar="DIR_A", help="The trace of the run you trust.")],
    second: Annotated[str, typer.Argument(metavar="DIR_B", help="The trace of the other run.")],
    exact: Annotated[
        bool, typer.Option("--exact", help="Ask for the same bits, and allow no rounding.")
    ] = False,
    report: ReportFile = None,
) -> None:
    """Name the first place where two traced runs part.

    The exit status is 0 if they agree, 1 if they differ, and 2 if they cannot be compared.
    """
    from stepgate_client.compare import steps
    from stepgate_client.launch.messages import remark
    from stepgate_client.launch.report_file import failure_reported, write_report
    from stepgate_client.render.comparison import comparison_text
    from stepgate_client.render.terminal import screen_of

    try:
        with failure_reported(report, "could not compare"):
            comparison = steps.compare_traces(first, second, exact=exact)
        print(comparison_text(comparison, screen_of(sys.stdout)))
        if report is not None:
            write_report(report, comparison)
    except StepgateError as error:
        remark(str(error))
        raise typer.Exit(FAILED) from None
    raise typer.Exit(0 if comparison.agree else DIFFER)
