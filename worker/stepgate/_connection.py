"""Connect whichever frameworks a script uses, each as soon as it is imported."""

import importlib
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from stepgate_common.errors import UnsupportedError
from stepgate_common.traces.files import FOLDER_VARIABLE
from stepgate_common.transport.address import DEFAULT_PORT

if TYPE_CHECKING:
    from collections.abc import Callable

    from stepgate.agent.agent import Agent
    from stepgate.agent.identity import Identity

ADDRESS_VARIABLE = "STEPGATE_ADDRESS"
_SELF_ATTACHING = ("torch", "keras")
_connected: tuple[str, str | None] | None = None
_hooked = False


def connect(address: str | None = None, *, on_lost: str | None = None) -> None:
    """Debug this process's training at a Stepgate server.

    `address` is `host:port`; by default it is STEPGATE_ADDRESS, or else this machine's port 6064.
    With `on_lost="wait"` a held worker stays held when the server goes silent.
    """
    from stepgate.agent.registry import check_on_lost, parse_addresses

    global _connected
    if address is None:
        address = os.environ.get(ADDRESS_VARIABLE, "").strip() or str(DEFAULT_PORT)
    check_on_lost(on_lost)
    _connected = ",".join(map(str, parse_addresses(address))), on_lost
    attach_frameworks()


def set_epoch(epoch: int) -> None:
    """Say how many passes over the data are complete, where the input does not show it."""
    if not hasattr(epoch, "__index__") or not 0 <= epoch < 2**63:
        raise ValueError(f"The epoch must be a whole number from 0, not {epoch!r}.")
    if is_connected() or "stepgate.agent.registry" in sys.modules:
        from stepgate.agent.registry import tell_epoch

        tell_epoch(int(epoch))


def set_step(step: int) -> None:
    """Say how many updates are complete, where a resumed job's optimizer does not show it."""
    if not hasattr(step, "__index__") or not 0 <= step < 2**53:
        raise ValueError(f"The step must be a whole number from 0, not {step!r}.")
    if is_connected() or "stepgate.agent.registry" in sys.modules:
        from stepgate.agent.registry import tell_step

        tell_step(int(step))


def step() -> AbstractContextManager[None]:
    """Say what one step is, where Stepgate cannot tell: `with stepgate.step(): ...`.

    Only PyTorch needs it. With no debugger, and in other frameworks, it does nothing.
    """
    adapter = sys.modules.get("stepgate.adapters.torch")
    return adapter.explicit_step() if adapter is not None else nullcontext()


def is_connected() -> bool:
    """Whether `connect` was called, STEPGATE_ADDRESS is set, or the job is being traced."""
    if _connected is not None or os.environ.get(ADDRESS_VARIABLE, "").strip():
        return True
    return bool(os.environ.get(FOLDER_VARIABLE))


def connected_agent(
    framework: str, identify: "Callable[[], Identity] | None" = None
) -> "Agent | None":
    """Return the agent that an adapter should report to, if any. Call it at the first run."""
    if not is_connected():
        return None
    from stepgate.agent.identity import discover
    from stepgate.agent.registry import agent_for

    address, on_lost = _connected or (os.environ.get(ADDRESS_VARIABLE, ""), None)
    return agent_for(address, framework, on_lost=on_lost, identify=identify or discover)


def attach_frameworks() -> None:
    """Install each framework's adapter now if it is imported, and otherwise when it is."""
    global _hooked
    if not _hooked:
        import wrapt

        _hooked = True
        for name in _SELF_ATTACHING:
            wrapt.register_post_import_hook(lambda module: _install(module.__name__), name)


def advise_on_watch() -> None:
    """For a script that `run` or `check` has started, and that may know nothing of us."""
    import wrapt

    from stepgate._unwatched import advice

    for name in ("jax", "tensorflow"):
        wrapt.register_post_import_hook(advice.install, name)


def _install(framework: str) -> None:
    try:
        importlib.import_module(f"stepgate.adapters.{framework}").install()
    except Exception as error:
        from stepgate.agent.log import warn

        general = f"cannot attach to {framework}, so it trains undebugged: {error!r}"
        warn(str(error) if isinstance(error, UnsupportedError) else general)
