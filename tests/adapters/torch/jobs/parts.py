"""What the jobs are made of."""

import hashlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.body = nn.Linear(6, 8)
        self.middle = middle or nn.Tanh()
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.middle(self.body(x)))  # line: forward


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def batches(count=24, seed=None):
    draws = torch.Generator().manual_seed(rank() if seed is None else seed)
    return [
        (torch.randn(4, 6, generator=draws), torch.randint(3, (4,), generator=draws))
        for _ in range(count)
    ]


def loader(count=6, **options):
    x, y = map(torch.cat, zip(*batches(count), strict=True))
    return DataLoader(TensorDataset(x, y), 4, **options)


def sgd(model, lr=0.05):
    return torch.optim.SGD(model.parameters(), lr, momentum=0.5)


def train(model, data=None, optimizer=None, loss_of=F.cross_entropy, between=lambda: None):
    optimizer = optimizer or sgd(model)
    for x, y in batches() if data is None else data:
        optimizer.zero_grad()
        loss = loss_of(model(x), y)  # line: loss
        loss.backward()
        between()  # line: between
        optimizer.step()  # line: step


def digest(*models):
    """Print a hash of all that training leaves behind."""
    tensors = [t for model in models for t in (*model.parameters(), *model.buffers())]
    tensors = [t.detach() for t in tensors] + [torch.get_rng_state()]
    tensors = [t.to_local() if hasattr(t, "to_local") else t for t in tensors]
    data = b"".join(t.cpu().reshape(-1).view(torch.uint8).numpy().tobytes() for t in tensors)
    print("digest", hashlib.sha256(data).hexdigest(), flush=True)
