"""What `run` and `check` print. A terminal that has gone must not stop them following the job."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TextIO

from stepgate_client.api.blocks import Block
from stepgate_client.render.terminal import render, render_message, screen_of


def print_findings(findings: Sequence[Mapping[str, Any]], stream: TextIO) -> None:
    if findings:
        _print(render([Block("findings", "findings", findings)], screen_of(stream)), stream)


def remark(message: str) -> None:
    """Says something of our own, on stderr: stdout is the job's."""
    _print(render_message(f"stepgate: {message}", screen_of(sys.stderr), ""), sys.stderr)


def _print(text: str, stream: TextIO) -> None:
    with suppress(OSError):
        print(text, file=stream, flush=True)
