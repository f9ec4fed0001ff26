"""Sketch a tensor on its own device, a block at a time. Only the host's results are waited for."""

import math
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from stepgate.adapters.torch.tensors import BITS, dtype_name
from stepgate.agent.trace_writer import LateSketch
from stepgate_common.traces import sketch
from stepgate_protos.v1.tensor_pb2 import Shard
from stepgate_protos.v1.trace_pb2 import Sketch

DEVICE_BLOCK = 2**22
_NO_DOUBLES = ("mps",)


@lru_cache(maxsize=128)
def _rows(device: Any, dtype: Any, *which: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(sketch.coefficients(*which), dtype=dtype, device=device)


@lru_cache(maxsize=1)
def _host_block() -> Tensor:
    """Fresh memory for each block would cost more in page faults than the copy does."""
    with torch.inference_mode(False):
        return torch.empty(sketch.BLOCK, dtype=torch.float64, device="cpu")


def sketch_tensor(values: Tensor, shard: Shard | None = None) -> LateSketch | None:
    """`values` is plain and dense, and no mode is looking.

    It computes in doubles, which no setting such as TF32 makes coarser.
    """
    dtype, device = dtype_name(values.dtype), values.device
    if values.is_complex() and shard is None:
        values = torch.view_as_real(values.resolve_conj())
    plain = values.layout is torch.strided and not values.is_complex()
    if not plain or not sketch.can_sketch(values.shape, shard):
        return None
    wide = torch.float32 if device.type in _NO_DOUBLES else torch.float64
    rows, bits, on_host = partial(_rows, device, wide), BITS[values.element_size()], values.is_cpu
    totals: list[Any] = [0.0, 0.0, 0, 0]
    limit = sketch.BLOCK if on_host else DEVICE_BLOCK
    for place, (view, starts) in enumerate(sketch.boxes(values.resolve_neg(), shard, limit)):
        if on_host:
            flat = _host_block()[: view.numel()]
            flat.view(view.shape).copy_(view)
        else:
            flat = view.to(wide, memory_format=torch.contiguous_format).reshape(-1)
        squares, nan = flat.dot(flat).item() if on_host else math.inf, 0
        if not squares < sketch.MASKED**2:
            nan = flat.isnan().sum()
            flat = flat.masked_fill(flat < sketch.MASKED, -math.inf).nan_to_num(**sketch.STAND_INS)
            squares = flat.dot(flat)
        checksum = view.view(bits).sum(dtype=bits)
        if on_host:  # numpy's calls cost less.
            block = flat.numpy().reshape(view.shape)
            figures = [sketch.project(block, starts, sketch.coefficients).copy(), squares, nan]
        else:
            figures = [sketch.project(flat.view(view.shape), starts, rows), squares, nan]
        figures.append(checksum.item() if on_host else checksum.long())
        totals = [a + b for a, b in zip(totals, figures, strict=True)] if place else figures
    return partial(_fetched, dtype, tuple(values.shape), shard, totals)


def _fetched(dtype: str, shape: tuple[int, ...], shard: Shard | None, totals: list[Any]) -> Sketch:
    figures = [each.cpu().numpy() if isinstance(each, Tensor) else each for each in totals]
    figures[1] = float(figures[1])
    return sketch.make_sketch(dtype, shape, shard, figures)
