"""The PyTorch adapter: it finds runs, steps and epochs in a script that knows nothing of it.

`hooks` tells the `session` what PyTorch is doing. Each step leaves a small `tape`, from which
`replay` makes an op-by-op `recording` when somebody needs one.
"""

from stepgate.adapters.torch.hooks import install, suspended

__all__ = ["install", "suspended"]
