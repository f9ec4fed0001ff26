"""`stepgate run`: an unmodified command under the debugger."""

from __future__ import annotations

from typing import Annotated

import typer

from stepgate_client.cli._hang_after import HangAfter
from stepgate_client.cli._quantities import Folder, FolderSize
from stepgate_protos.address import parse_address

# Whatever follows the command's first word is the command's, with or without `--`.
TAKES_A_COMMAND = {"allow_interspersed_args": False}
JobCommand = Annotated[
    list[str],
    typer.Argument(metavar="-- COMMAND...", help="A python, torchrun or mpiexec command."),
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
    hang_after: HangAfter = None,
    folder: Folder = None,
    dir_size: FolderSize = None,
) -> None:
    """Run a training command under the debugger, and exit as it does.

    The job is held before its first run. Commands come from a prompt or from piped input; when
    they end, the job trains on and its findings are printed.
    """
    from stepgate_client.launch.process import LaunchError, become, exit_as

    flags = serve_flags(hang_after, folder, dir_size)
    if flags and debugger is not None:
        flag = flags[0].partition("=")[0]
        raise typer.BadParameter(f"with --debugger, give {flag} to that `stepgate serve` instead.")
    try:
        if debugger is not None:
            become(command, ",".join(str(parse_address(each)) for each in debugger.split(",")))
        from stepgate_client.launch.attended import run_job

        status = run_job(command, *flags)
    except LaunchError as error:
        from stepgate_client.launch.watch import remark

        remark(str(error))
        status = error.status
    exit_as(status)
