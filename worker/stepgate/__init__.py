"""What a training script imports: `connect`, `watch`, `set_epoch`, and `tf` with `tf_debug`."""

from stepgate._connection import connect, set_epoch
from stepgate._watch import watch

__all__ = ["connect", "set_epoch", "watch"]
