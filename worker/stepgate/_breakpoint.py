"""`stepgate.breakpoint()`. Under `stepgate run`, Python's own `breakpoint()` calls it too."""

import sys
from typing import TYPE_CHECKING

from stepgate._connection import connected_agent, is_connected

if TYPE_CHECKING:
    from stepgate.agent.agent import Agent


def breakpoint(*unused: object, **options: object) -> None:
    """Stop the whole job on this line. With no debugger, or no console awaited, it goes on."""
    if not is_connected() and "stepgate.agent.registry" not in sys.modules:
        return
    from stepgate.agent.script_values import warn_once

    if (agent := _agent()) is not None and agent.active:
        agent.break_at(sys._getframe(1))
    elif (torch := sys.modules.get("torch")) and torch.utils.data.get_worker_info():
        warn_once("a breakpoint in a loader's worker cannot stop. Give the loader num_workers=0.")


def _agent() -> "Agent | None":
    from stepgate.agent.registry import agents

    if made := agents():
        return made[0]
    used = [name for name in ("keras", "jax", "tensorflow") if name in sys.modules]
    if not used and (adapter := sys.modules.get("stepgate.adapters.torch")):
        return adapter.joined_agent()  # type: ignore[no-any-return]
    if used[:1] == ["jax"]:
        from stepgate.adapters.jax.watcher import connect

        return connect()
    return connected_agent(used[0] if used else "graph")
