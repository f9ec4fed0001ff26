"""The PyTorch adapter: it finds runs, steps and epochs in a script that knows nothing of it.

`patches` tell the `session` what PyTorch is doing, and `steps` says what that means. Each step
leaves a short tape, which `capture` replays under a trace when a step must be explained.
"""

from stepgate.adapters.torch.devices import read_later
from stepgate.adapters.torch.patches.install import explicit_step, install, joined_agent, suspended

__all__ = ["explicit_step", "install", "joined_agent", "read_later", "suspended"]
