"""`stepgate stacks`: where the ranks of a job are, though it was started without Stepgate."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from stepgate_client.cli._report import ReportFile
from stepgate_common.errors import StepgateError

HANGS, FAILED = 1, 2


def stacks(
    pid: Annotated[
        int, typer.Argument(metavar="PID", min=1, help="The job's launcher, or any of its workers.")
    ],
    seconds: Annotated[
        int, typer.Option(min=1, max=3600, metavar="N", help="Watch it for this long.")
    ] = 3,
    report: ReportFile = None,
) -> None:
    """Name the rank and the line that a hung job waits for. It needs nothing of the job.

    The exit status is 1 if the job hangs, 0 if it moves, and 2 if that cannot be told.
    """
    from stepgate_client.launch.messages import print_findings, remark
    from stepgate_client.launch.report_file import failure_reported, write_report
    from stepgate_client.render.reports import stack_lines
    from stepgate_client.render.terminal import render_lines, screen_of
    from stepgate_client.stacks.diagnosis import diagnose

    try:
        with failure_reported(report, "could not be read"):
            found = diagnose(pid, seconds)
        print(render_lines(stack_lines(found.stacks), screen_of(sys.stdout)), end="\n\n")
        print_findings([{**each, "stacks": []} for each in found.findings], sys.stdout)
        if not found.findings and found.moved:
            print(f"No hang was seen in {seconds} s: the job is at work.")
        for sentence in found.examined.unseen:
            remark(sentence)
        if report is not None:
            write_report(report, found)
    except StepgateError as error:
        remark(str(error))
        raise typer.Exit(FAILED) from None
    raise typer.Exit(HANGS if found.findings else 0 if found.moved else FAILED)
