"""A small language over tensors that looks like numpy, and can reach nothing else."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from stepgate_common.errors import ExpressionError, StepgateError, quoted
from stepgate_common.frame import Array
from stepgate_common.language.expressions.budget import Budget
from stepgate_common.language.expressions.functions import subscript
from stepgate_common.language.expressions.parser import Constant, FunctionCall, Read, Step, parse

__all__ = ["evaluate", "subscripted", "tensor_names"]


def tensor_names(text: str) -> list[str]:
    """Check an expression's syntax, and return the tensors that it reads, each once, in order."""
    return list(dict.fromkeys(step.name for step in parse(text) if isinstance(step, Read)))


def evaluate(text: str, read: Callable[[str], Array]) -> Array:
    """Compute an expression. The result may be a view of a tensor, so never write to it.

    `read` is called once for each tensor, and what it raises passes through.
    """
    return np.asarray(_run(parse(text), cache(read), text).pop())


def subscripted(text: str) -> tuple[str, list[Any]] | None:
    """If an expression is one tensor with a subscript of constants, return its name and keys."""
    first, *rest = parse(text)
    if not isinstance(first, Read) or any(isinstance(step, Read) for step in rest):
        return None
    if not rest:
        return first.name, []
    last = rest[-1]
    if not isinstance(last, FunctionCall) or last.function is not subscript:
        return None
    left = [0]
    for step in rest[:-1]:
        left.append(left[-1] + 1 - (step.arguments if isinstance(step, FunctionCall) else 0))
    if 0 in left[1:]:  # Something has been done to the tensor before this subscript.
        return None
    keys = _run(rest[:-1], np.asarray, text)
    return None if any(isinstance(key, bool) for key in keys) else (first.name, keys)


def _run(steps: list[Step], read_once: Callable[[str], Array], text: str) -> list[Any]:
    budget = Budget()
    stack: list[Any] = []
    for step in steps:
        if isinstance(step, Constant):
            stack.append(step.value)
        elif isinstance(step, Read):
            stack.append(np.asarray(read_once(step.name)))
        else:
            first = len(stack) - step.arguments
            stack[first:] = [_call(step, stack[first:], budget, text)]
    return stack


def _call(call: FunctionCall, values: list[Any], budget: Budget, text: str) -> Any:
    split = len(values) - len(call.keywords)
    keywords = dict(zip(call.keywords, values[split:], strict=True))
    try:
        with np.errstate(all="ignore"):
            return call.function(budget, *values[:split], **keywords)
    except StepgateError as error:
        raise ExpressionError(f"In {quoted(text)}: {call.name} {error}") from None
    except (ArithmeticError, IndexError, MemoryError, RuntimeError, TypeError, ValueError) as error:
        operands = ", ".join(_described(v) for v in values[:4] if isinstance(v, np.ndarray))
        reason = str(error).strip().partition("\n")[0][:200].rstrip(".") or "out of memory"
        raise ExpressionError(
            f"In {quoted(text)}: {call.name} failed: {reason}."
            + (f" It was given {operands}." if operands else "")
        ) from None


def _described(array: Array) -> str:
    return f"{array.dtype.name} {list(array.shape)}"
