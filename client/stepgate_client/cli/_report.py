"""The `--report` option, which `check`, `compare` and `stacks` share."""

from contextlib import suppress
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from stepgate_common.errors import StepgateError

ReportFile = Annotated[
    str | None,
    typer.Option(
        metavar="FILE", is_eager=True, help="Write the result here: a page if .html, else JSON."
    ),
]


class ReportingCommand(TyperCommand):
    """Writes the report for a bad argument too, or an earlier one would pass for this one."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except typer.BadParameter:
            from stepgate_client.launch.report_file import NOT_STARTED, write_failure

            with suppress(StepgateError):
                write_failure(ctx.params.get("report"), NOT_STARTED)
            raise
