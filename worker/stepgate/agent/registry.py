"""The process's agents: one for each server, closed at exit and inert after a fork."""

import atexit
import math
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from stepgate._uncaught import on_uncaught
from stepgate.agent.agent import Agent
from stepgate.agent.base import LEASE_SECONDS
from stepgate.agent.identity import Identity, discover
from stepgate.agent.log import warn
from stepgate.agent.trace_agent import TracingAgent
from stepgate_common.errors import AddressError
from stepgate_common.traces.files import FOLDER_VARIABLE, STEPS_VARIABLE, StepRange, parse_steps
from stepgate_common.transport.address import Address, parse_address

MAX_ADDRESSES = 16
_agents: dict[tuple[Address, ...], Agent] = {}
_lock = threading.Lock()
_told_epoch: int | None = None
_told_step: int | None = None


def parse_addresses(addresses: str | int | Sequence[str | int]) -> tuple[Address, ...]:
    """Parse one address, several joined by commas, or a list. Raises AddressError."""
    if isinstance(addresses, str):
        addresses = addresses.split(",")
    elif not isinstance(addresses, list | tuple):
        addresses = [addresses]  # type: ignore[list-item]
    if not 0 < len(addresses) <= MAX_ADDRESSES:
        raise AddressError(f"Give 1 to {MAX_ADDRESSES} debug server addresses, each as host:port.")
    return tuple(parse_address(address) for address in addresses)


def agent_for(
    addresses: str | int | Sequence[str | int],
    framework: str,
    *,
    on_lost: str | None = None,
    identify: Callable[[], Identity] = discover,
) -> Agent:
    """Return the agent for a server, making it if need be. It connects at its first run.

    `on_lost` is "continue" (the default) or "wait", which keeps a hold however long the server
    is silent. STEPGATE_ON_LOST sets it too. Under `stepgate trace` no server is dialled.
    """
    folder = os.environ.get(FOLDER_VARIABLE)
    parsed = () if folder else parse_addresses(addresses)
    check_on_lost(on_lost)
    with _lock:
        if parsed not in _agents:
            if not _agents:
                _watch_process()
            agent = _agents[parsed] = (
                TracingAgent(Path(folder), _traced_steps(), identify(), framework)
                if folder
                else Agent(
                    parsed, identify(), framework, lease_seconds=_lease(on_lost), monitored=True
                )
            )
            if _told_epoch is not None:
                agent.set_epoch(_told_epoch, told=True)
            if _told_step is not None:
                agent.set_step(_told_step)
        return _agents[parsed]


def _traced_steps() -> StepRange:
    return parse_steps(os.environ.get(STEPS_VARIABLE, ""))


def check_on_lost(on_lost: str | None) -> None:
    if on_lost is not None and str(on_lost).lower() not in ("continue", "wait"):
        raise ValueError(f'on_lost must be "continue" or "wait", not {on_lost!r}.')


def tell_epoch(epoch: int) -> None:
    """Pass the user's own epoch to every agent, present or future."""
    global _told_epoch
    _told_epoch = epoch
    for agent in agents():
        agent.set_epoch(epoch, told=True)


def tell_step(step: int) -> None:
    """Likewise, the user's own step."""
    global _told_step
    _told_step = step
    for agent in agents():
        agent.set_step(step)


def agents() -> list[Agent]:
    """Return every agent made so far."""
    return list(_agents.values())


def _lease(on_lost: str | None) -> float:
    if (on_lost or os.environ.get("STEPGATE_ON_LOST", "")).strip().lower() == "wait":
        return math.inf
    text = os.environ.get("STEPGATE_LEASE_SECONDS", "").strip()
    with suppress(ValueError):
        if (seconds := float(text or LEASE_SECONDS)) >= 1:
            return seconds
    warn(f"STEPGATE_LEASE_SECONDS must be 1 or more, not {text!r}. Using {LEASE_SECONDS:g}.")
    return LEASE_SECONDS


def _report_uncaught(error: BaseException) -> None:
    with suppress(SystemExit, KeyboardInterrupt):  # The process is ending as it is.
        for agent in agents():
            if isinstance(error, Exception):
                agent.crashed(error)
            else:
                agent.interrupted()


def _watch_process() -> None:
    on_uncaught(_report_uncaught)
    atexit.register(_close)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_abandon)
    # A child of multiprocessing leaves by os._exit, and runs only that module's finalisers.
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, _close, exitpriority=0)


def _close() -> None:
    for agent in agents():
        agent.close()


def _abandon() -> None:
    global _lock
    _lock = threading.Lock()
    for agent in agents():
        agent.abandon()
