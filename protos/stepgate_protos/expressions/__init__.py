"""A small language over tensors that looks like numpy, and can reach nothing else."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from stepgate_protos.errors import ExpressionError, StepgateError, quoted
from stepgate_protos.expressions.budget import Budget
from stepgate_protos.expressions.parser import Call, Constant, Read, parse
from stepgate_protos.frame import Array

__all__ = ["evaluate", "tensor_names"]


def tensor_names(text: str) -> list[str]:
    """Check an expression's syntax, and return the tensors that it reads, each once, in order."""
    return list(dict.fromkeys(step.name for step in parse(text) if isinstance(step, Read)))


def evaluate(text: str, read: Callable[[str], Array]) -> Array:
    """Compute an expression. The result may be a view of a tensor, so never write to it.

    `read` is called once for each tensor, and what it raises passes through.
    """
    read_once = cache(read)
    budget = Budget()
    stack: list[Any] = []
    for step in parse(text):
        if isinstance(step, Constant):
            stack.append(step.value)
        elif isinstance(step, Read):
            stack.append(np.asarray(read_once(step.name)))
        else:
            first = len(stack) - step.arguments
            stack[first:] = [_call(step, stack[first:], budget, text)]
    return np.asarray(stack.pop())


def _call(call: Call, values: list[Any], budget: Budget, text: str) -> Any:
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
