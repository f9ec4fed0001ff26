"""`stepgate.set_rows` and `stepgate.log`. Neither ever raises, or waits for a device."""

import sys
from contextlib import suppress
from typing import Any

from stepgate._connection import is_connected


def set_rows(ids: Any) -> None:
    """Name the dataset rows of the batch that is about to be trained on, in its order.

    `ids` is a list, an array or a tensor of whole numbers, or a list of names. It is needed where
    no DataLoader tells them. With gradient accumulation, call it for each micro-batch.
    """
    if not _is_heard():
        return
    from stepgate.agent.script_values import MAX_ROWS, as_rows, told, warn_once

    told.rows = _on_device(ids) or as_rows(ids)
    if told.rows is None:
        warn_once(
            f"stepgate.set_rows takes a flat list of up to {MAX_ROWS:,} whole numbers or names, "
            f"and got a {type(ids).__name__} that is not one. Those rows stay unknown."
        )


def log(**values: Any) -> None:
    """Add numbers to the history, each as a curve: `stepgate.log(accuracy=0.93)`.

    They belong to the step in progress, or else to the one just ended. A tensor of one element
    may be given as it is.
    """
    if not _is_heard():
        return
    from stepgate.agent.script_values import told, warn_once

    registry = sys.modules.get("stepgate.agent.registry")
    agent = next(iter(registry.agents()), None) if registry else None
    for name, value in values.items():
        if (number := _number(value)) is None:
            warn_once(
                f"stepgate.log takes single numbers, and {name[:80]!r} is not one. It is left out."
            )
        else:
            told.log(agent and agent.latest_step, name, number)
    if agent is not None:
        agent.take_logged()


def _is_heard() -> bool:
    """Not while torch.compile traces the call, which then leaves nothing in its graph."""
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    if compiler is not None and compiler.is_compiling():
        return False
    return is_connected() or "stepgate.agent.registry" in sys.modules


def _on_device(value: Any) -> Any:
    adapter = sys.modules.get("stepgate.adapters.torch")
    return adapter.read_later(value) if adapter is not None else None


def _number(value: Any) -> Any:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if isinstance(value, str | bytes) or any(n != 1 for n in getattr(value, "shape", ())):
            return None
        if hasattr(value, "is_ready") and not value.is_ready():  # A JAX array never changes.
            return value.item
        return _on_device(value) or float(value.item() if hasattr(value, "item") else value)
    return None
