"""Imports PyTorch once, and forks a fresh process for each job that a test asks for.

Each line of input is a request. The children of one without an address never connect, so PyTorch is
not wrapped in them.
"""

import gc
import importlib
import json
import multiprocessing
import os
import sys

import torch
import torch._dynamo
import torch.distributed as dist

import stepgate
import stepgate.adapters.torch
import stepgate.agent.registry


def work(request, rank):
    folder, ranks = request["folder"], request["ranks"]
    for number, stream in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{folder}/{rank}.{stream}", os.O_WRONLY | os.O_CREAT), number)
    os.chdir(folder)
    os.environ.update(request["variables"])
    if request["address"] or request["variables"]:
        os.environ["STEPGATE_JOB"] = request["job"]
        stepgate.connect(request["address"] or None)
    if ranks > 1:
        os.environ["LOCAL_RANK"] = str(rank)  # DeepSpeed asks for it.
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    torch.manual_seed(0)
    module, function = request["name"].split(".")
    getattr(importlib.import_module(module), function)(*request["arguments"])


def launch(request):
    try:
        fork = torch.multiprocessing.start_processes
        fork(lambda rank: work(request, rank), nprocs=request["ranks"], start_method="fork")
        outcome = ""
    except Exception as error:
        outcome = str(error)
    with open(f"{request['folder']}/ending", "w") as file:
        file.write(outcome)
    os.rename(file.name, f"{request['folder']}/ended")


if __name__ == "__main__":
    gc.freeze()
    for line in sys.stdin:
        child = multiprocessing.get_context("fork").Process(target=launch, args=[json.loads(line)])
        child.start()
        print(child.pid, flush=True)
