"""A small DDP job with a config, a helper and some awkward values. Each argument adds one."""

import dataclasses
import os
import sys
import threading

import torch
import torch.distributed as dist
from torch import nn

import stepgate

HOW = sys.argv[1:]


@dataclasses.dataclass
class Schedule:
    rate: float = 0.1
    warmup: tuple = (1, 2)


@dataclasses.dataclass
class Config:
    schedule: Schedule = dataclasses.field(default_factory=Schedule)
    extra: dict = dataclasses.field(default_factory=lambda: {"depth": {"layers": 2}})
    reads: int = 0

    @property
    def counted(self):
        self.reads += 1
        return self.reads


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.first(x).relu()  # line: hidden
        width = 8  # line: inner
        return self.last(hidden[:, :width])  # line: inner_next


def scale_at(step):
    halved = step // 2  # line: helper
    return 1.0 + halved


def loss_of(model, batch, step):
    password = "hunter2"
    predicted = model(batch["x"])
    if "fails" in HOW and step == 2:
        raise KeyError(len(password))  # line: raises
    return (predicted - batch["y"]).square().mean()


def main():
    ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    cfg = Config()
    if "early" in HOW:
        breakpoint()  # line: early
    torch.manual_seed(0)
    net = model = Net()
    if ranks > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(net)
    if "compiled" in HOW:
        model = torch.compile(model, backend="aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), cfg.schedule.rate / 10)
    for step in range(6):
        batch = {"x": torch.arange(12.0).reshape(3, 4) / 10 + rank, "y": torch.ones(3, 1)}
        scale = scale_at(step)  # line: plain
        label = max(  # line: long
            step,
            3,
        )
        loss = loss_of(model, batch, step) * scale  # line: loss
        if "asks" in HOW and step == 3 and rank == ranks - 1:
            stepgate.breakpoint()  # line: asks
        if "hangs" in HOW and step == 3 and rank == 1:
            threading.Event().wait()  # line: hangs
        loss.backward()  # line: backward
        optimizer.step()
        optimizer.zero_grad()
    weights = torch.cat([each.flatten() for each in net.parameters()])
    print(f"rank {rank} ends {label} {cfg.reads} {weights.double().sum().item().hex()}", flush=True)
    print("traced" if sys.gettrace() else "untraced", flush=True)
    if ranks > 1:
        dist.destroy_process_group()


main()  # line: main
