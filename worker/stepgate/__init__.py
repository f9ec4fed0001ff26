"""What a training script imports: `connect`, `watch`, `set_epoch`, and `tf` with `tf_debug`."""

from stepgate._connection import connect, set_epoch

__all__ = ["connect", "set_epoch"]
