"""When a process gets its agent, and what is put back when it loses it."""

from __future__ import annotations

import atexit
import multiprocessing.util
import sys
from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch

from stepgate import _connection
from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.context import context
from stepgate.adapters.torch.devices import accelerator
from stepgate.adapters.torch.distributed.groups import identify
from stepgate.adapters.torch.distributed.waits import GroupWaits
from stepgate.adapters.torch.loader_stacks import owing_worker
from stepgate.adapters.torch.modes import without_modes
from stepgate.adapters.torch.updates import Updates
from stepgate.agent.containment import contained
from stepgate.agent.identity import Launch
from stepgate.agent.log import warn
from stepgate.agent.signals import signals
from stepgate_common.errors import UnsupportedError
from stepgate_protos.v1.finding_pb2 import RankStack

if TYPE_CHECKING:  # A process that never trains does not import gRPC.
    from stepgate.agent.agent import Agent

# Every contained method shares one wrapper's code, and so is hidden by this.
_internals.hidden_from_compiler(contained(print))


class Attachment:
    """A session's beginning and end. It has no agent until the process is seen to train."""

    def __init__(self) -> None:
        self.agent: Agent | None = None
        self.joined: Agent | None = None
        """The agent from the moment that the process could hang, which may be before it trains."""
        self.active = True
        self.listening = False
        """Whether torch functions outside modules are to be taped."""
        self.fetching: Any = None
        """The loader's iterator, while the training thread waits for it."""
        self.has_peers = False
        self.updates = Updates(self._no_optimizer_left)
        self.frame = self.updates.frame
        self.checks = self.updates.silent
        self.waits = GroupWaits()

    @contained
    def join(self, launch: Launch | None = None) -> None:
        """Let the server see this process, with nothing held until it trains."""
        if self.joined is None and torch.utils.data.get_worker_info() is None:
            self.joined = _connection.connected_agent("torch", partial(identify, launch))
            if self.joined is not None:
                has_peers = self.joined.identity.world_size > 1
                self.joined.join(self.waits if has_peers else None, self._loader)

    def _loader(self) -> RankStack | None:
        return None if (iterator := self.fetching) is None else owing_worker(iterator)

    def fail(self, error: Exception) -> None:
        signals.let_through(error)
        if not self.active:
            return
        if self.joined is not None:
            self.joined.fail(error)
        else:
            general = f"cannot follow this PyTorch job, so it trains undebugged: {error!r}"
            warn(str(error) if isinstance(error, UnsupportedError) else general)
        self.end()

    def end(self) -> None:
        self.active = self.listening = False
        self.updates.silent.early.drop()
        self.frame.start_step()

    @contained
    def _no_optimizer_left(self) -> None:
        """The collector calls this, on any thread and between any two instructions."""
        is_safe = context.idle and get_ident() == context.thread and not accelerator.is_capturing()
        if is_safe and self.active and self.agent is not None:
            context.idle = False
            try:
                with without_modes():
                    self.updates.release_large_model(self.agent)
            finally:
                context.idle = True

    @contained
    def finish(self) -> None:
        """The process is ending, and no error was left uncaught."""
        if self.agent is not None and self.agent.active and not hasattr(sys, "last_value"):
            with without_modes():
                self.updates.finish(self.agent)
        self.active = False

    def crashed(self, error: Exception) -> None:
        """Report an error that ends the process without reaching `sys.excepthook`."""
        if self.joined is not None:
            self.joined.crashed(error)
            self.end()

    def _connect(self) -> bool:
        if self.agent is None:
            self.join()
            self.agent = self.joined
            if self.agent is None or not self.agent.active:
                self.end()
                return False
            accelerator.find()
            self.has_peers = self.updates.loading.has_peers = self.agent.identity.world_size > 1
            self.frame.call_sites.has_peers = self.has_peers
            self.updates.silent.agent = self.agent
            self.checks.early.wanted &= self.agent.finds_faults
            self.frame.replays = self.agent.replays
            atexit.register(self.finish)
            # A forked child of multiprocessing runs these finalisers, and nothing from atexit.
            multiprocessing.util.Finalize(None, self.finish, exitpriority=1)
            self.updates.names.add_weights(self.updates.optimizers.weights())
            self.agent.resume_from(self.updates.optimizers.restored_steps())
        return True
