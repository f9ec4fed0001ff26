"""What the adapter does without, where this PyTorch lacks a private name that it needs."""

from enum import Enum

import torch

from stepgate.agent.log import warn
from stepgate_common.errors import UnsupportedError

_said: set["Feature"] = set()


class Feature(Enum):
    """Each value says what follows from its loss. `_internals` lists the names that each needs."""

    STEPS = "this job trains undebugged"
    OPS = "no op can be looked at: a NaN is found, with its step, but not where it was born"
    COMPILED = "a job that calls torch.compile trains undebugged"
    LOADERS = "epochs, loading times and a DataLoader's rows are unknown"
    ROWS = "a DataLoader's rows are unknown, unless stepgate.set_rows names them"
    CLIPPING = "a gradient's norm is that from after clipping"
    LOADER_STACKS = "a hang in a DataLoader's worker has no line"
    GROUPS = "a job with a process group trains undebugged"
    GLOO_COUNTS = "on gloo, a hang is seen only where a rank stands in a collective or in backward"
    GLOO_TIMEOUTS = "on gloo, a hold that another rank waits for ends before the group's timeout"
    JOINT_REPLAYS = "a step that holds a collective cannot be replayed; --every-op needs no replay"
    SHARDS = "a sharded model trains undebugged"
    LOSS_SCALE = "a GradScaler's scale is unknown"

    def lost(self, name: str) -> UnsupportedError:
        return UnsupportedError(f"PyTorch {torch.__version__} has no {name}, so {self.value}.")

    def report_lost(self, name: str) -> None:
        """Say so, once."""
        if self not in _said:
            _said.add(self)
            warn(str(self.lost(name)))
