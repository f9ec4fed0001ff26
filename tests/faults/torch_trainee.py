"""The fault suite's PyTorch job, for torchrun: `torch_trainee.py FOLDER ddp|fsdp [STEPS]`.

It knows nothing of Stepgate. Each rank logs a hash of its weights after every step. It writes a
checkpoint every few steps, and at SIGUSR1; at SIGTERM it writes one and exits. Files in the folder
tell it to `finish`, or a rank to `raise`.
"""

import datetime
import hashlib
import itertools
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

TIMEOUT_SECONDS, STEP_SECONDS, SAVE_EVERY = 8, 0.03, 7
folder, wrapper, *last = Path(sys.argv[1]), *sys.argv[2:]
wishes = dict.fromkeys([signal.SIGTERM, signal.SIGUSR1], False)
for number in wishes:
    signal.signal(number, lambda number, _: wishes.update({number: True}))

# torchrun's store outlives an attempt, and would hand out the last one's addresses.
store, rank, size = next(dist.rendezvous("env://"))
store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 6))
    if wrapper == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    for part in (model[0], model[3], model):
        fully_shard(part)
    return model


def save(step):
    torch.save((model.state_dict(), optimizer.state_dict()), folder / f"part-{rank}")
    (folder / f"part-{rank}").rename(folder / f"checkpoint-{step}-{rank}")


def restore():
    steps = [[int(p.name.split("-")[1]) for p in folder.glob(f"checkpoint-*-{r}")] for r in (0, 1)]
    if step := max(set(steps[0]) & set(steps[1]), default=0):
        weights, state = torch.load(folder / f"checkpoint-{step}-{rank}", weights_only=False)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    return step


def log(*words):
    with (folder / f"log-{rank}").open("a") as file:
        print(*words, file=file)


model = build()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
first = restore()
dist.barrier()
dist.group.WORLD.set_timeout(datetime.timedelta(seconds=TIMEOUT_SECONDS))
log("from", first)
for step in itertools.count(first):
    if (order := folder / f"raise-{rank}").exists():
        order.unlink()
        raise OSError("planted")
    torch.manual_seed(2 * step + rank)
    batch = torch.randn(8, 6)
    optimizer.zero_grad()
    loss = (model(batch) - batch).square().mean()
    loss.backward()
    optimizer.step()
    weights = torch.cat([local(weight.detach()).flatten() for weight in model.parameters()])
    log("step", step, hashlib.sha256(weights.numpy().tobytes()).hexdigest())
    time.sleep(0 if last else STEP_SECONDS)
    done = [str(step + 1)] == last or (folder / "finish").exists()
    dist.all_reduce(agreed := torch.tensor([done, *wishes.values()], dtype=torch.int))
    done, preempted, warned = agreed.tolist()
    if preempted or warned or (step % SAVE_EVERY == SAVE_EVERY - 1 and not last):
        save(step + 1)
    if preempted or warned:
        wishes[signal.SIGUSR1] = False
        log("saved", step + 1)
    if done or preempted:
        break
log("timeout", dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.seconds)
dist.destroy_process_group()
