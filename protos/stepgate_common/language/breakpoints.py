"""Read what follows `break`, at a console or after `--break`."""

import math
import operator
import re
from collections.abc import Callable, Sequence

from stepgate_common.errors import StepgateError, quoted
from stepgate_common.language.conditions import parse_condition
from stepgate_protos.v1.worker_pb2 import Breakpoint

FIGURES = ("loss", "grad_norm", "learning_rate", "loss_scale")
_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_FIGURE_TEST = re.compile(rf"(?:if )?({'|'.join(FIGURES)}) ?([<>]=?) ?(.*)", re.IGNORECASE)
_FILE_LINE = re.compile(r"(.+\.(?:py|pyw|ipynb)|<.+>):(\d{1,9})", re.IGNORECASE)


def on_figure(words: Sequence[str]) -> Breakpoint | None:
    """Read a test such as `loss > 5`; None if the words are something else."""
    if not (parts := _FIGURE_TEST.fullmatch(" ".join(words))):
        return None
    try:
        limit = float(parts[3])
    except ValueError:
        limit = math.nan
    if math.isnan(limit):
        raise StepgateError(f"{parts[1]} is compared with a number, not {quoted(parts[3])}.")
    return Breakpoint(figure=parts[1].lower(), condition=f"{parts[2]} {limit:.15g}")


def figure_test(condition: str) -> Callable[[float], bool]:
    sign, _, limit = condition.partition(" ")
    compare, number = _COMPARISONS[sign], float(limit)
    return lambda value: bool(compare(value, number))


def split_condition(words: Sequence[str]) -> tuple[Sequence[str], str]:
    """Return the words before `if`, and the condition after it, which has been checked."""
    lowered = [word.lower() for word in words]
    if "if" not in lowered:
        return words, ""
    split = lowered.index("if")
    parse_condition(condition := " ".join(words[split + 1 :]))
    return words[:split] or ["*"], condition


def on_ops(target: Sequence[str], condition: str) -> Breakpoint:
    if len(target) != 1:
        raise StepgateError(
            "Give one op glob, FILE:LINE or `step N`, then `if` and a condition; a health check; "
            f"or a test such as `loss > 5`, of {', '.join(FIGURES)}."
        )
    if (breakpoint := on_line(target[0])) is None:
        return Breakpoint(op=target[0], condition=condition)
    breakpoint.condition = condition
    return breakpoint


def on_line(word: str) -> Breakpoint | None:
    place = _FILE_LINE.fullmatch(word)
    return Breakpoint(line={"file": place[1], "line": int(place[2])}) if place else None


def target_of(breakpoint: Breakpoint) -> str:
    targets = {
        "op": breakpoint.op,
        "line": f"{breakpoint.line.file}:{breakpoint.line.line}",
        "step": f"step {breakpoint.step}",
        "check": breakpoint.check,
        "figure": breakpoint.figure,
    }
    return targets.get(breakpoint.WhichOneof("target") or "", "")
