"""A job that uses what its arguments name, and makes a NaN in its last step."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import stepgate

USES = sys.argv[1:]
if address := os.environ.get("DEBUGGER"):
    stepgate.connect(address)
if "group" in USES:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
if "shards" in USES:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,)))
if "compiler" in USES:
    model = torch.compile(model, backend="eager")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.GradScaler("cpu", init_scale=2.0, enabled="scaler" in USES)
for step, rows in enumerate(DataLoader(torch.rand(8, 4), batch_size=2, num_workers=1)):
    optimizer.zero_grad()
    squares = model(rows).square().sum()
    loss = torch.sqrt(squares - 1e9 * (step == 3))  # line: root
    if "group" in USES:
        dist.all_reduce(loss.detach().clone())
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    print(loss.item().hex())
