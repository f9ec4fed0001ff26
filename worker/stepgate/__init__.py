"""What a training script imports. `tf` and `tf_debug` are modules beside these."""

from stepgate._breakpoint import breakpoint
from stepgate._connection import connect, set_epoch, set_step, step
from stepgate._values import log, set_rows
from stepgate._watch import watch

__all__ = ["breakpoint", "connect", "log", "set_epoch", "set_rows", "set_step", "step", "watch"]
