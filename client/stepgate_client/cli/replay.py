"""`stepgate replay`: one saved step, with no job and no server."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

from stepgate_common.programs import module_command


def replay(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A file that `save` wrote.")],
) -> None:
    """Run a saved step again, with no job and no server."""
    path = os.path.join(".", file) if file.startswith("-") else file
    # The replay is the worker's code, which the client may not import.
    os.execv(sys.executable, module_command("stepgate.replay", path))
