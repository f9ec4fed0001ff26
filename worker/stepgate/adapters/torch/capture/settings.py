"""What the `with` blocks around a call had switched on, which a replay must switch on again."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from stepgate.adapters.torch import _internals

AUTOCAST_DEVICES = ("cuda", "cpu", "xpu", "mps")


@dataclass(slots=True)
class CallSettings:
    grad_enabled: bool
    autocast: list[tuple[str, Any]] | None
    attention: list[bool] | None
    """Which kernels `sdpa_kernel` allowed."""
    sharding: Any
    """What `loss_parallel` and `implicit_replication` had told DTensor."""
    default_device: Any

    @classmethod
    def now(cls, *, of_model: bool, has_peers: bool) -> "CallSettings":
        return cls(
            torch.is_grad_enabled(),
            _autocast() if _internals.autocast_is_on() else None,
            _internals.attention_kernels() if of_model else None,
            _internals.sharding_rules() if has_peers else None,
            _internals.default_device() if _internals.function_modes_on() else None,
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
            for device, dtype in self.autocast or ():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            if self.default_device is not None:
                stack.enter_context(self.default_device)
            if self.attention is not None:
                stack.callback(_internals.set_attention_kernels, _internals.attention_kernels())
                _internals.set_attention_kernels(self.attention)
            if self.sharding is not None:
                stack.callback(_internals.set_sharding_rules, _internals.sharding_rules())
                _internals.set_sharding_rules(self.sharding)
            yield


def _autocast() -> list[tuple[str, Any]]:
    return [
        (d, torch.get_autocast_dtype(d)) for d in AUTOCAST_DEVICES if torch.is_autocast_enabled(d)
    ]
