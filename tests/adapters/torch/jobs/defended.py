"""Jobs with defences of their own: timeouts, signal handlers and checkpoints."""

import asyncio
import datetime
import itertools
import math
import signal
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from parts import Net, batches, digest, rank, train
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import stepgate

TIMEOUT_SECONDS = 4


def impatient(detail=False, stuck_at=None, spike_at=None):
    """Averages by hand in a group of its own, since DDP itself crashes under DETAIL."""
    if detail:
        dist.set_debug_level(dist.DebugLevel.DETAIL)
    group = dist.new_group(timeout=datetime.timedelta(seconds=TIMEOUT_SECONDS))
    model = Net()

    def data():
        for step, (x, y) in enumerate(batches(12)):
            if (step, rank()) == (spike_at, 1):
                time.sleep(0.3)  # Rank 0 is in its collective before any word of a hold.
                x = x * 1e4
            yield x, y

    def average(steps=itertools.count()):  # noqa: B008
        if (next(steps), rank()) == (stuck_at, 1):
            threading.Event().wait()
        for weight in model.parameters():
            dist.all_reduce(weight.grad, group=group)

    train(model, data(), between=average)
    backend = group._get_backend(torch.device("cpu"))
    backend = getattr(backend, "wrapped_pg", backend)
    Path(f"timeout-{rank()}").write_text(str(backend.options._timeout.total_seconds()))
    digest(model)


class Preempted(Exception):
    pass


def preemptible(how):
    """Trains until a signal comes to any rank, and then writes a checkpoint."""
    model, told = Net(), torch.zeros(1)

    def handler(*_):
        if how == "raises":
            raise Preempted
        told.fill_(1)

    def data():
        for batch in itertools.cycle(batches()):
            agreed = told.clone()
            if dist.is_initialized():
                dist.all_reduce(agreed)
            if agreed:
                return
            yield batch

    signal.signal(signal.SIGUSR1, handler)
    if how == "asyncio":  # It takes the descriptor at which Python notes signals.
        (loop := asyncio.new_event_loop()).add_signal_handler(signal.SIGUSR2, print)
    try:
        train(model, data())
    except Preempted:
        print("caught", flush=True)
    torch.save(model.state_dict(), f"checkpoint-{rank()}")
    if how == "asyncio":
        loop.close()


def resumed(how):
    """Its NaN is in the fourth step of this process."""
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    if how in ("restored", "on rank 0") and rank() == 0:
        moments = {"exp_avg": torch.zeros(8, 6), "exp_avg_sq": torch.zeros(8, 6)}
        state = {0: {"step": torch.tensor(500.0), **moments}}
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    if how == "primed":
        get_optimizer_state_dict(model, optimizer)

    def data():
        for step, (x, y) in enumerate(batches(6), 500):
            if how == "told":
                stepgate.set_step(step)
            yield x * (float("nan") if (step, rank()) == (503, 0) else 1), y

    def average():
        for weight in model.parameters() if dist.is_initialized() else ():
            dist.all_reduce(weight.grad)

    train(model, data(), optimizer, between=average)


def leaves_bad_batches(bad_steps, test, normalised=False):
    """Tests its loss, and makes no backward pass from one that is not finite."""
    model = Net(torch.nn.BatchNorm1d(8) if normalised else None)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, (x, _) in enumerate(batches(16)):
        loss = model(x / (step not in bad_steps)).square().mean()
        if not (math.isfinite(loss) if test == "math" else torch.isfinite(loss)):
            continue
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    digest(model)
