"""Summaries taken where a tensor lives, beside numpy's of the same values."""

import device
import numpy as np
import torch

from stepgate.adapters.torch.capture.summaries import Summaries, Summary
from stepgate.adapters.torch.tensors import to_numpy
from stepgate_common.tensors.stats import COUNTS, summarise


def compare(where):
    device.install()
    values = torch.randn(700, 400)
    odd = values[:9, :9].clone()
    odd[0, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, 0])
    tensors = [values, values.t()[1::2], odd, odd.half(), odd.bfloat16(), odd.double()]
    tensors += [
        odd * 1e30,
        odd * 1e-30,
        odd + 1000,
        odd > 0,
        (values * 9).long(),
        odd[0, 0],
        odd[:0],
    ]
    tensors.append(odd * torch.nan)
    for tensor in tensors:
        summary = Summaries().fill(Summary(), tensor.to(where))
        ours, exact = (
            summary.stats("", tensor.dtype, tensor.shape, None),
            summarise("", to_numpy(tensor)),
        )
        assert [getattr(ours, key) for key in COUNTS] == [getattr(exact, key) for key in COUNTS]
        for key in ("min", "max", "mean", "std", "norm"):
            np.testing.assert_allclose(
                getattr(ours, key), getattr(exact, key), rtol=1e-3, atol=1e-5 * exact.std
            )
    print(len(tensors), "agree")
