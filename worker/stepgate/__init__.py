"""What a training script imports. `tf` and `tf_debug` are modules beside these."""

from stepgate._connection import connect, set_epoch, set_step, step
from stepgate._watch import watch

__all__ = ["connect", "set_epoch", "set_step", "step", "watch"]
