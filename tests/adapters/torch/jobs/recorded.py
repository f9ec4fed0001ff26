"""Jobs for the history, `--skip-bad-steps` and `rewind`."""

import json

import torch
import torch.nn.functional as F
from parallel import shared
from parts import Net, batches, digest, rank
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepgate


def adam(steps=40):
    """Prints each step's figures of `head.weight`, as the script itself works them out."""
    model = Net()
    groups = [{"params": model.body.parameters()}, {"params": model.head.parameters(), "lr": 0.001}]
    optimizer = torch.optim.AdamW(groups, 0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step // 10))
    figures = []
    for step, (x, y) in enumerate(batches(steps)):
        F.cross_entropy(model(x), y).backward()
        weight = model.head.weight
        old, gradient = weight.detach().clone(), weight.grad.norm().item()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        stepgate.log(twice=torch.tensor(2.0 * step), loss=1, note="no number")
        figures.append([old.norm().item(), gradient, ((weight - old).norm() / old.norm()).item()])
    print(json.dumps(figures))


def leaks(leaking, steps=32, first=0):
    import time

    model, kept = Net(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, (x, y) in enumerate(batches(steps)):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        kept.append(torch.ones(2**20 * leaking * (step >= first)))
        time.sleep(0.05)  # A step must last this long to have its memory read.


def bad_batches(how, bad, left_out=False):
    """Rank 1, or the only one, has a NaN in the second row of each `bad` step."""
    x, y = map(torch.cat, zip(*batches(12), strict=True))
    for step in bad if rank() == (how != "") else ():
        x[4 * step + 1, 0] = torch.nan
    model, _ = shared(Net(None if how else nn.BatchNorm1d(8)), how)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step, (inputs, targets) in enumerate(DataLoader(TensorDataset(x, y), 4)):
        if not (left_out and step in bad):
            F.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
    digest(model.module if how == "ddp" else model) if how else print(model.eval()(x[:1]).tolist())


def takes(how, numbers):
    """Trains on those batches, of which number 99 has a NaN."""
    data = dict(enumerate(batches(32)))
    data[99] = data[0][0] * torch.nan, data[0][1]
    model = Net(nn.BatchNorm1d(8) if how in ("", "scaled") else None)
    if how.startswith("zero"):
        return _with_deepspeed(model, int(how[-1]), [data[number] for number in numbers])
    if how == "fsdp1":
        from torch.distributed.fsdp import FullyShardedDataParallel

        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    elif how == "tensor":
        from torch.distributed.tensor import parallel

        plan = {"body": parallel.ColwiseParallel(), "head": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, torch.distributed.init_device_mesh("cpu", (2,)), plan)
        data = dict(enumerate(batches(32, seed=0)))
    else:
        model, _ = shared(model, how)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
    scaler = torch.amp.GradScaler("cpu", growth_interval=3, enabled=how == "scaled")
    for x, y in map(data.get, numbers):
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()
    print(scaler.get_scale())
    digest(model)


def _with_deepspeed(model, stage, data):
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": stage}}
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for x, y in data:
        engine.backward(F.cross_entropy(engine(x), y))
        engine.step()
    digest(model)
