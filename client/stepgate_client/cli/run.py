"""`stepgate run`: an unmodified command under the debugger."""

from __future__ import annotations

from typing import Annotated

import typer

from stepgate_client.cli._hang_after import HangAfter
from stepgate_client.cli._orders import Breaks, KeepSize, KeepWeights, SkipBadSteps, order_flags
from stepgate_client.cli._quantities import Folder, FolderSize
from stepgate_common.transport.address import parse_address

# Whatever follows the command's first word is the command's, with or without `--`.
TAKES_A_COMMAND = {"allow_interspersed_args": False}
JobCommand = Annotated[
    list[str],
    typer.Argument(metavar="-- COMMAND...", help="A python, torchrun or mpiexec command."),
]
Ignores = Annotated[
    list[str] | None,
    typer.Option(
        "--ignore",
        metavar="KIND[:GLOB]",
        help="Leave out findings of this kind, or those whose subject, op or file matches. "
        "May be repeated.",
    ),
]


def serve_flags(hang_after: float | None, folder: str | None, dir_size: int | None) -> list[str]:
    """The options that `run` and `check` hand on to their own server."""
    given = {"hang-after": hang_after, "dir": folder, "dir-size": dir_size}
    return [f"--{flag}={value}" for flag, value in given.items() if value]


def run(
    command: JobCommand,
    debugger: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Report to this server, and show no console here."),
    ] = None,
    lines: Annotated[
        list[str] | None,
        typer.Option(
            "--command",
            "-c",
            metavar="COMMAND",
            help="Run this console command, with no prompt. May be repeated. "
            "`-c -` reads commands from standard input.",
        ),
    ] = None,
    ignores: Ignores = None,
    hang_after: HangAfter = None,
    folder: Folder = None,
    dir_size: FolderSize = None,
    breaks: Breaks = None,
    skip_bad_steps: SkipBadSteps = 0,
    keep_weights: KeepWeights = None,
    keep_size: KeepSize = None,
) -> None:
    """Run a training command under the debugger, and exit as it does.

    In a terminal, or with -c, the job is held before its first run. When the console's commands
    end, the job trains on and its findings are printed.
    """
    from stepgate_client.launch.messages import remark
    from stepgate_client.launch.process import LaunchError, become, exit_as

    flags = serve_flags(hang_after, folder, dir_size)
    flags += order_flags(breaks, skip_bad_steps, keep_weights, keep_size)
    if flags and debugger is not None:
        flag = flags[0].partition("=")[0]
        raise typer.BadParameter(f"with --debugger, give {flag} to that `stepgate serve` instead.")
    if lines and debugger is not None:
        raise typer.BadParameter("with --debugger, give -c to `stepgate attach` instead.")
    if ignores and debugger is not None:
        raise typer.BadParameter("with --debugger no finding is printed here: leave --ignore out.")
    try:
        if debugger is not None:
            from stepgate_client.launch.remote_ranks import reaching_remote_ranks

            address = ",".join(str(parse_address(each)) for each in debugger.split(","))
            become(*reaching_remote_ranks(command, address))
        from stepgate_client.launch.attended import run_job
        from stepgate_client.launch.ignoring import read_ignores

        status = run_job(command, lines or (), read_ignores(ignores or ()), hang_after, *flags)
    except LaunchError as error:
        remark(str(error))
        status = error.status
    exit_as(status)
