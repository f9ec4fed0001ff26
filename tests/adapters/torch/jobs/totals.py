"""The gradient check, on both sides of the size at which it changes its kernel."""

import math

import torch

from stepgate.adapters.torch.devices import total


def with_last(value):
    for rows in (3, 300):
        tensor = torch.ones(rows, 257)
        tensor[-1, -1] = float(value)
        for each in (tensor, tensor.t(), tensor.bfloat16(), tensor.to_sparse()):
            print(math.isfinite(total([torch.ones(2), each])))
