"""The training names of `tf`."""

from stepgate.graph.namespace import Namespace
from stepgate.graph.train import global_step, optimizer, optimizers, session_run_hook

__all__ = ["train"]

train = Namespace(
    "tf.train",
    Optimizer=optimizer.Optimizer,
    **{k: v for k, v in vars(optimizers).items() if k.endswith("Optimizer") and k[0] not in "_O"},
    **{k: v for k, v in vars(global_step).items() if k.endswith("global_step")},
    **{k: v for k, v in vars(session_run_hook).items() if k.startswith("Session")},
)
