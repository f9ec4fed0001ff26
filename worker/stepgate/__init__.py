"""What a training script imports: `connect`, `watch`, `step`, `set_epoch`, `tf` and `tf_debug`."""

from stepgate._connection import connect, set_epoch, step
from stepgate._watch import watch

__all__ = ["connect", "set_epoch", "step", "watch"]
