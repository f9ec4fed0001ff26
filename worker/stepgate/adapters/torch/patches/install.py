"""Put every patch in place. Nothing is attached to the user's objects, so they pickle and copy as
ever. Code that torch.compile is tracing passes straight through.
"""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.context import context
from stepgate.adapters.torch.features import Feature
from stepgate.adapters.torch.patches import (
    backward,
    calls,
    clipping,
    collectives,
    deepspeed,
    groups,
    loaders,
    optimizers,
    saving,
)
from stepgate.adapters.torch.patches.following import after_fork, enter, leave, session, taper
from stepgate.adapters.torch.script import TorchArrays
from stepgate.adapters.torch.steps.machine import Event
from stepgate.agent.script.libraries import LIBRARIES

_installed = False


def install() -> None:
    """Wrap PyTorch. Nothing connects until the process trains, or makes a process group."""
    global _installed
    if _installed:
        return
    _internals.require(Feature.STEPS)
    _installed = True
    try:
        for patches in (
            calls,
            backward,
            clipping,
            loaders,
            optimizers,
            collectives,
            deepspeed,
            saving,
            groups,
        ):
            patches.install()
    except Exception:
        session.end()  # Those that are in place then pass every call on.
        raise
    LIBRARIES.append(TorchArrays())
    sys.modules["torch.multiprocessing.spawn"].sys = _SpawnedSys()  # type: ignore[attr-defined]
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=after_fork)
    if "torch._dynamo" in sys.modules:  # Making an optimizer imports it.
        _catch_up()


@contextmanager
def suspended() -> Iterator[None]:
    """Report nothing of what is done inside, since another adapter does."""
    idle, listening = context.idle, taper.off()
    context.idle = False
    context.suspended += 1
    try:
        yield
    finally:
        context.idle = idle
        context.suspended -= 1
        if listening:
            taper.on()


@contextmanager
def explicit_step() -> Iterator[None]:
    """Make all that is done inside one step."""
    if not (_installed and _tell(Event.ENTER)):
        yield
        return
    try:
        yield
    except Exception:
        _tell(Event.ABANDON)
        raise
    _tell(Event.EXIT)


def joined_agent() -> Any:
    """Return the agent, for a process that may not have trained yet; None in a loader's worker."""
    session.join()
    return session.joined


def _tell(event: Event) -> bool:
    calls.open_call(sys._getframe())
    if not enter(claims=True):
        return False
    try:
        session.block(event)
    finally:
        leave()
    return True


def _catch_up() -> None:
    """Find what the script made before it called `connect`."""
    for each in gc.get_objects():
        if issubclass(type(each), Optimizer) and "param_groups" in vars(each):
            session.optimizer_made(each)
        elif issubclass(type(each), LRScheduler):
            session.frame.settings.schedulers.add(each)
        elif issubclass(type(each), DistributedDataParallel):
            session.updates.replicas.wrappers.add(each)
    if enter(claims=True):
        leave()


class _SpawnedSys:
    """`sys` for torch.multiprocessing.spawn, which catches a child's error and calls `exit`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys, name)

    def exit(self, code: Any = None) -> None:
        if isinstance(error := sys.exc_info()[1], Exception):
            with suppress(SystemExit, KeyboardInterrupt):
                session.crashed(error)
        sys.exit(code)
