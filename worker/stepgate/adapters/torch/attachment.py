"""When a process gets its agent, and what is put back when it loses it."""

from __future__ import annotations

import atexit
import multiprocessing.util
import sys
from typing import TYPE_CHECKING

import torch

from stepgate import _connection
from stepgate.adapters.torch.containment import contained
from stepgate.adapters.torch.devices import accelerator
from stepgate.adapters.torch.distributed.groups import Timeouts, identify
from stepgate.adapters.torch.modes import without_modes
from stepgate.adapters.torch.updates import Updates
from stepgate.agent.log import warn

if TYPE_CHECKING:  # A process that never trains does not import gRPC.
    from stepgate.agent.agent import Agent


class Attachment:
    """A session's beginning and end. It has no agent until the process is seen to train."""

    def __init__(self) -> None:
        self.agent: Agent | None = None
        self.ended = False
        self.listening = False
        """Whether torch functions outside modules are to be taped."""
        self.early_collectives = 0
        """How many collectives came before the first run."""
        self.has_peers = False
        self.updates = Updates()
        self.frame = self.updates.frame
        self._timeouts = Timeouts()

    def follow(self) -> None:
        """Keep up with the agent, which may have been armed, disarmed or switched off."""
        agent = self.agent
        if agent is None or not agent.active:
            self.end()
        elif self.has_peers:
            self._timeouts.follow(agent.armed)

    def fail(self, error: Exception) -> None:
        if self.agent is not None:
            self.agent.fail(error)
        else:
            warn(f"cannot follow this PyTorch job, so it trains undebugged: {error!r}")
        self.end()

    def end(self) -> None:
        self.ended, self.listening = True, False
        self.frame.start_step()
        try:
            self._timeouts.follow(armed=False)
        except Exception as error:
            warn(f"cannot put back the process group's timeout: {error!r}")

    @contained
    def finish(self) -> None:
        """The process is ending, and no error was left uncaught."""
        if self.agent is not None and self.agent.active and not hasattr(sys, "last_value"):
            with without_modes():
                self.updates.finish(self.agent)
        self.ended = True

    def crashed(self, error: Exception) -> None:
        """Report an error that ends the process without reaching `sys.excepthook`."""
        if self.agent is not None:
            self.agent.crashed(error)
            self.end()

    def _connect(self) -> bool:
        if self.agent is None:
            if torch.utils.data.get_worker_info() is None:
                self.agent = _connection.connected_agent("torch", identify)
            if self.agent is None or not self.agent.active:
                self.end()
                return False
            accelerator.find()
            self.has_peers = self.updates.loading.has_peers = self.agent.identity.world_size > 1
            self.frame.habits.has_peers = self.has_peers
            self.frame.replays = self.agent.replays
            atexit.register(self.finish)
            # A forked child of multiprocessing runs these finalisers, and nothing from atexit.
            multiprocessing.util.Finalize(None, self.finish, exitpriority=1)
            self.updates.names.add_weights(self.updates.optimizers.weights())
            if self.early_collectives:
                self.agent.collective("collective", count=self.early_collectives)
                self.agent.collective_done()
        return True
