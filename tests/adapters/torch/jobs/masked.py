"""Healthy jobs that hold an Inf from their start."""

import torch
from parts import Net, train
from torch import nn


class Masked(Net):
    def __init__(self, spare=0):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.table = nn.Parameter(torch.tensor([0, 0, 0, torch.inf]))
        self.spare = nn.ParameterList(torch.ones(2) for _ in range(spare))

    def forward(self, x):
        return super().forward(x) * (x[:, :2] + self.mask).softmax(1)[:, :1] + self.table[0]


def alone():
    train(Masked())


def sharded(spare):
    """The table's Inf is in the shard of rank 1."""
    from torch.distributed.fsdp import fully_shard

    train(fully_shard(Masked(spare)))
