"""`stepgate check`: an unmodified command, diagnosed with nobody watching."""

from __future__ import annotations

from typing import Annotated

import typer

from stepgate_client.cli._hang_after import HangAfter
from stepgate_client.cli._orders import Breaks, KeepSize, KeepWeights, SkipBadSteps, order_flags
from stepgate_client.cli._quantities import Folder, FolderSize
from stepgate_client.cli._report import ReportFile
from stepgate_client.cli._serve_options import EveryOp
from stepgate_client.cli.run import Ignores, JobCommand, serve_flags
from stepgate_common.errors import StepgateError


def check(
    command: JobCommand,
    report: ReportFile = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 1 for a warning too.")
    ] = False,
    ignores: Ignores = None,
    allow_unwatched: Annotated[
        bool, typer.Option("--allow-unwatched", help="Pass even if no step was examined.")
    ] = False,
    hang_after: HangAfter = None,
    folder: Folder = None,
    dir_size: FolderSize = None,
    breaks: Breaks = None,
    skip_bad_steps: SkipBadSteps = 0,
    keep_weights: KeepWeights = None,
    keep_size: KeepSize = None,
    every_op: EveryOp = False,
) -> None:
    """Run a training command unattended, and name the root cause of what goes wrong.

    A NaN or a hang ends the job. The exit status is 0 with no findings, 1 with some, and 2 if the
    job failed with none, or if no step was examined.
    """
    from stepgate_client.launch.ignoring import read_ignores
    from stepgate_client.launch.messages import remark
    from stepgate_client.launch.report_file import NOT_STARTED, failure_reported
    from stepgate_client.launch.unattended import FAILED, CheckSettings, check_job

    try:
        with failure_reported(report, NOT_STARTED):
            flags = serve_flags(hang_after, folder, dir_size) + ["--every-op"] * every_op
            flags += order_flags(breaks, skip_bad_steps, keep_weights, keep_size)
            ignored = read_ignores(ignores or ())
        settings = CheckSettings(report, ignored, strict, allow_unwatched, hang_after)
        status = check_job(command, settings, *flags)
    except StepgateError as error:  # The usual status for an error, 1, means findings here.
        remark(str(error))
        status = FAILED
    raise typer.Exit(status)
