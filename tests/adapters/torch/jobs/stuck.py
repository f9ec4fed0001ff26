"""Jobs that hang or die, and jobs that only look as if they did."""

import ctypes
import datetime
import io
import mmap
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from parts import Net, batches, digest, rank, train
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

UNTIL_TOLD = "until [ -e go ]; do sleep 0.5; done"


def block():
    threading.Event().wait()  # line: block


def at_step(step, culprit, action=block):
    """The job's batches, with something done on one rank before one of them."""
    for number, batch in enumerate(batches(8)):
        if (number, rank()) == (step, culprit):
            action()
        yield batch


def polled(group=None):
    """As under NCCL, the calls return at once and the rank stands somewhere else."""
    model = Net()

    def average():
        works = [dist.all_reduce(w.grad, group=group, async_op=True) for w in model.parameters()]
        while not all(work.is_completed() for work in works):
            time.sleep(0.001)

    return model, average


def behind_polling():
    model, average = polled()
    train(model, at_step(3, 1), between=average)


def behind_two_groups():
    """Rank 0 waits for rank 1, which waits for rank 2 in a group that rank 0 is not in."""
    first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
    model = Net()

    def average():
        for group in [[first], [second, first], [second]][rank()]:
            dist.all_reduce(model.head.bias.grad.clone(), group=group)

    train(model, at_step(3, 2), between=average)


def behind_a_receive():
    """Each rank hands a number on to the one before it."""

    def relay():
        if rank() < 2:
            dist.recv(torch.zeros(1), rank() + 1)
        if rank():
            dist.send(torch.zeros(1), rank() - 1)

    train(Net(), at_step(3, 2), between=relay)


def before_training():
    if rank() == 1:
        block()
    train(DDP(Net()))


def alone():
    train(Net(), at_step(3, 0))


class Rows:
    def __init__(self, bad_row, keeps_lock):
        self.bad_row = bad_row
        self.read = (ctypes.PyDLL if keeps_lock else ctypes.CDLL)(None).read

    def __len__(self):
        return 32

    def __getitem__(self, row):
        if row == self.bad_row:
            self.read(os.pipe()[0], ctypes.create_string_buffer(1), 1)  # line: read
        return torch.ones(6), 0


def in_a_loader_worker(bad_row, keeps_lock):
    train(Net(), DataLoader(Rows(bad_row, keeps_lock), 4, num_workers=2))


class SlowFile:
    def write(self, data):
        until_told()
        return len(data)

    def flush(self):
        pass


def until_told():
    while not Path("go").exists():
        time.sleep(0.02)


def saves_slowly(timeout):
    group = dist.new_group(timeout=datetime.timedelta(seconds=timeout))
    model = DDP(Net(), process_group=group)
    train(model, at_step(3, 1, lambda: torch.save(model.state_dict(), SlowFile())))
    digest(model)


def uploads_slowly():
    model = DDP(Net())

    def step_three():
        torch.save(model.state_dict(), io.BytesIO())
        until_told()

    train(model, at_step(3, 0, step_three))


def waits_after_training():
    train(Net())
    until_told()


def waits_for_a_program():
    train(Net(), at_step(3, 0, lambda: subprocess.run(UNTIL_TOLD, shell=True, check=True)))


def keeps_the_lock():
    train(
        DDP(Net()) if dist.is_initialized() else Net(),
        at_step(3, 0, lambda: ctypes.PyDLL(None).system(UNTIL_TOLD.encode())),
    )


def computes_alone():
    def compute():
        while not Path("go").exists():
            sum(range(10**5))

    train(Net(), at_step(8 - 1, 0, compute))


def dies(name):
    def die():
        if name == "SIGSEGV":
            ctypes.string_at(0)  # line: SIGSEGV
        if name == "SIGBUS":
            with open("mapped", "w+b") as file:
                file.truncate(4096)
                page = mmap.mmap(file.fileno(), 4096)
                file.truncate(0)
                page[0]  # line: SIGBUS
        os.kill(os.getpid(), getattr(signal, name))

    if dist.is_initialized():
        train(DDP(Net()), at_step(5, 1, die))
    else:
        train(Net(), at_step(5, 0, die))
