"""Jobs on the stand-in accelerator. None of them reads the device while it trains."""

import json
import threading

import device
import faulty
import torch
import torch.nn.functional as F
from parts import Apply, Net, batches, digest, sgd, train
from torch import nn

device.install()


def moved(data):
    return [(x.to(device.NAME), y.to(device.NAME)) for x, y in data]


def reads_in_each_step(how):
    """Prints how often the host waited in each step. The model has 320 weights."""
    model = Net(nn.Sequential(*(nn.Linear(8, 8) for _ in range(158)))).to(device.NAME)
    optimizer, data, reads = sgd(model), moved(batches(24)), []
    for x, y in data:
        before = device.state.reads
        for _ in range(2 if how == "micro_batches" else 1):
            F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        reads.append(device.state.reads - before)
    print(json.dumps(reads))


def captures():
    """Steps 3 to 5 are captured whole, as `torch.cuda.graph` would."""
    model = Net().to(device.NAME)
    optimizer, data = sgd(model), moved(batches(12))
    train(model, data[:3], optimizer)
    with device.capturing():
        train(model, data[3:6], optimizer)
    train(model, data[6:], optimizer)
    print("illegal", device.state.illegal)


def drops_out():
    model = Net(nn.Dropout(0.5)).to(device.NAME)
    train(model, moved(batches()))
    print(torch.simulated.get_rng_state().sum().item())
    digest(model)


def nan(phase):
    def middle(x):
        x.register_hook(lambda _: threads.add(threading.get_ident()))
        return (faulty.root if phase == "backward" else faulty.ratio)(x)

    threads = set()
    train(faulty.unbiased(Apply(middle)).to(device.NAME), moved(faulty.blanked()))
    print("another thread", bool(threads - {threading.get_ident()}))


def asserts():
    """A kernel fails in step 5, and the host hears of it at its next read, which is ours."""
    steps = iter(range(24))
    model = Net().to(device.NAME)
    train(model, moved(batches()), between=lambda: next(steps) == 5 and device.poison())


def by_default():
    """`forward` makes a tensor with no word of where."""
    data = moved(faulty.blanked())
    model = faulty.unbiased(Apply(lambda x: faulty.ratio(x * torch.ones(8)))).to(device.NAME)
    torch.set_default_device(device.NAME)
    train(model, data)
