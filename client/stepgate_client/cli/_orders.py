"""The options by which `run`, `check` and `serve` have every job act with nobody watching."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from stepgate_client.cli._quantities import size
from stepgate_common.errors import StepgateError

if TYPE_CHECKING:
    from stepgate_protos.v1.worker_pb2 import Breakpoint, StandingOrders

MAX_BREAKS, MAX_SKIPS, MAX_KEPT = 16, 1000, 64
KEPT, KEEP_BYTES = 3, 2**32

Breaks = Annotated[
    list[str] | None,
    typer.Option(
        "--break",
        metavar="CONDITION",
        help="Warn of each hit and go on. It takes what `break` does, such as 'grad_norm > 100' or "
        "'fc*/linear if max > 50'. May be repeated.",
    ),
]
SkipBadSteps = Annotated[
    int,
    typer.Option(
        metavar="N",
        min=0,
        max=MAX_SKIPS,
        show_default=False,
        help="Drop up to N updates that hold a NaN or an Inf, and warn of each with its rows.",
    ),
]
KeepWeights = Annotated[
    str | None,
    typer.Option(
        metavar="EVERY[:COUNT]",
        help=f"Keep the weights and the optimizer's state every so many steps, for `rewind`: "
        f"the last COUNT, or {KEPT}.",
    ),
]
KeepSize = Annotated[
    int | None,
    typer.Option(
        metavar="SIZE",
        parser=size,
        help="The host memory that those may take on each rank. 4GiB by default.",
    ),
]


def read_orders(
    breaks: Sequence[str] | None, skips: int, keep: str | None, keep_size: int | None
) -> StandingOrders | None:
    """Raises StepgateError for what cannot be read."""
    if keep_size and not keep:
        raise StepgateError("--keep-size bounds what --keep-weights keeps. Give that too.")
    if not (breaks or skips or keep):
        return None
    from stepgate_protos.v1.worker_pb2 import StandingOrders

    orders = StandingOrders(skips=skips)
    if len(breaks or ()) > MAX_BREAKS:
        raise StepgateError(f"--break may be given {MAX_BREAKS} times. Join conditions with `or`.")
    for number, text in enumerate(breaks or (), 1):
        try:
            orders.breakpoints.append(_breakpoint(text))
        except StepgateError as error:
            raise StepgateError(f"--break {text[:80]!r}: {error}") from None
        orders.breakpoints[-1].id = number
    if keep:
        parts = re.fullmatch(r"(\d{1,12})(?::(\d{1,4}))?", re.sub(r"[\s,_]", "", keep))
        if not parts or not int(parts[1]) or not 0 < int(parts[2] or KEPT) <= MAX_KEPT:
            raise StepgateError(
                f"--keep-weights takes a number of steps, and perhaps how many states to keep, up "
                f"to {MAX_KEPT}: such as 500 or 500:4, not {keep[:80]!r}."
            )
        orders.keep_every, orders.keep_count = int(parts[1]), int(parts[2] or KEPT)
        orders.keep_bytes = keep_size or KEEP_BYTES
    return orders


def order_flags(
    breaks: Sequence[str] | None, skips: int, keep: str | None, keep_size: int | None
) -> list[str]:
    """Check them, and return them as flags for `serve`."""
    read_orders(breaks, skips, keep, keep_size)
    given = {"skip-bad-steps": skips, "keep-weights": keep, "keep-size": keep_size}
    flags = [f"--break={text}" for text in breaks or ()]
    return flags + [f"--{flag}={value}" for flag, value in given.items() if value]


def _breakpoint(text: str) -> Breakpoint:
    from stepgate_common.control.checks import CHECKS, read_threshold
    from stepgate_common.language import breakpoints, command_line
    from stepgate_common.language.conditions import parse_condition
    from stepgate_protos.v1.worker_pb2 import Breakpoint

    words = command_line.split(text)
    words = words[1:] if words[:1] == ["break"] else words
    if not words:
        raise StepgateError("it needs a condition, such as 'loss > 5'.")
    if (name := words[0].lower().replace("-", "_")) in CHECKS:
        return Breakpoint(check=name, condition=f"{read_threshold(name, ' '.join(words[1:])):.15g}")
    if name == "step":
        raise StepgateError(
            "a step is no condition. `break step N` at a console holds the job there."
        )
    if (found := breakpoints.on_figure(words)) is not None:
        return found
    try:
        parse_condition(" ".join(words))
    except StepgateError:
        target, condition = breakpoints.split_condition(words)
    else:
        target, condition = ["*"], " ".join(words)
    found = breakpoints.on_ops(target, condition)
    if not condition:
        raise StepgateError(
            f"it is no health check, and has no condition. The checks are {', '.join(CHECKS)}; "
            f"for an op, write '{words[0][:80]} if max > 10'."
        )
    return found
