"""The MLPs and a small transformer in PyTorch, under DDP when there are several ranks."""

import os
from collections.abc import Callable
from itertools import cycle, pairwise

import torch
from torch import nn

import stepgate
from benchmarks.workloads import data

VOCABULARY, WIDTH, SEQUENCE, BATCH = 256, 128, 64, 16


def _model_and_batches(size: str) -> tuple[nn.Module, list[tuple[torch.Tensor, ...]]]:
    if size == "transformer":
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
        parts = [nn.Embedding(VOCABULARY, WIDTH), nn.TransformerEncoder(layer, 2)]
        model = nn.Sequential(*parts, nn.Linear(WIDTH, VOCABULARY), nn.Flatten(0, 1))
        tokens = torch.randint(VOCABULARY, (data.BATCHES, BATCH, SEQUENCE + 1))
        return model, [(each[:, :-1], each[:, 1:].flatten()) for each in tokens]
    pairs = pairwise(data.WIDTHS[size])
    parts = [part for pair in pairs for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*parts[:-1]), [tuple(map(torch.tensor, b)) for b in data.batches(size)]


def _remove_silent_checks() -> None:
    from stepgate.adapters.torch.patches.following import session

    checks = session.checks
    checks.early.wanted = checks.graphs.wants_graph = False
    checks.before_update = checks.after_update = checks.graphs.step_done = lambda *_: None
    checks.modes.training_call = lambda *_: False


def build(size: str, variant: str, address: str) -> Callable[[], object]:
    if variant in ("armed", "unchecked"):
        stepgate.connect(address)
    if variant == "traced":
        os.environ.update(STEPGATE_TRACE_DIR=address, STEPGATE_TRACE_STEPS="0:1000")
        stepgate.connect()
    if variant == "unchecked":
        _remove_silent_checks()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.autograd.set_detect_anomaly(variant == "anomaly")
    model, batches = _model_and_batches(size)
    if int(os.environ["WORLD_SIZE"]) > 1:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    parameters, feeds = list(model.parameters()), cycle(batches)
    optimizer = torch.optim.SGD(parameters, lr=data.RATE)

    def step() -> None:
        inputs, labels = next(feeds)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        if variant == "bare-check":
            norms = torch._foreach_norm([parameter.grad for parameter in parameters])
            assert torch.stack(norms).sum().isfinite()
        optimizer.step()

    return step
