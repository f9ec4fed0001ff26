"""PyTorch steps that are large in one way: in values, micro-batches, weights or ops.

A size is such as `ops-2000`. With `-nan` after it, every third step makes a NaN in its first op.
"""

from collections.abc import Callable
from itertools import count

import torch
from torch import nn

import stepgate


class Deep(nn.Module):
    def __init__(self, layers: int, width: int, repeats: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.repeats = repeats

    def forward(self, x: torch.Tensor, divisor: float) -> torch.Tensor:
        x = x / divisor
        for layer in self.layers:
            x = layer(x)
            for _ in range(self.repeats):
                x = x.tanh()
        return x


def build(size: str, variant: str, address: str) -> Callable[[], object]:
    if variant == "armed":
        stepgate.connect(address)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    kind, number, *nan = size.split("-")
    amount = int(number)
    # With 2**18 rows of 64, each input and each value has 64 MiB.
    layers, width, repeats, rows, micro_batches = {
        "gigabytes": (amount * 4, 64, 4, 2**18, 1),
        "batches": (1, 64, 3, 2**18, amount),
        "weights": (amount // 2, 8, 1, 4, 1),
        "ops": (2, 8, amount // 4, 4, 1),  # Half of them are backward ops.
    }[kind]
    model, steps = Deep(layers, width, repeats), count()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    sound = {name: weight.clone() for name, weight in model.state_dict().items()}

    def step() -> None:
        spoils = bool(nan) and next(steps) % 3 == 1
        optimizer.zero_grad()
        for place in range(micro_batches):
            divisor = float(not (spoils and place == micro_batches // 2))
            batch = torch.rand(rows, width)
            model(batch, divisor).square().mean().backward()
        optimizer.step()
        if spoils:
            model.load_state_dict(sound)

    return step
