"""Simulated workers, many to a process: each has the real agent, and its own connection."""

import multiprocessing
import sys
import threading
import time
from functools import partial
from multiprocessing.synchronize import Barrier

import grpc
import numpy as np

from benchmarks import bare
from stepgate.agent.agent import Agent
from stepgate.agent.identity import Identity
from stepgate.agent.interface import Sentinels
from stepgate_common.frame import Array
from stepgate_common.transport.address import parse_address
from tests.support.processes import ROOT, Lab, Process
from tests.support.toy import ToyFrame

STEP_SECONDS = 0.25
PER_PROCESS = 50


class ReplicaFrame(ToyFrame):
    """Gives the rules that compare ranks something to compare."""

    def weight_names(self) -> list[str]:
        return ["w:0"]

    def sample_weight(self, name: str, limit: int) -> Array:
        return self.read(name)[:limit]

    def sample_batch(self, limit: int) -> list[Array]:
        return [self.read("x")]

    def replica_group(self) -> str:
        return "all"


def start(lab: Lab, job: str, address: str, size: int, elements: int = 64) -> Process:
    """Start `size` workers with weights of so many elements. The job "bare" only echoes."""
    return lab.python("-m", __name__, job, address, size, elements, cwd=ROOT)


def train(who: Identity, address: str, elements: int, all_reduce: threading.Barrier) -> None:
    agent = Agent([parse_address(address)], who, "toy")
    values = {"w": np.ones(elements), "x": np.zeros(2)}
    frame = ReplicaFrame(values, {})
    while True:
        values["x"][:] = who.rank, agent.step
        agent.run(frame)
        agent.collective("all_reduce")
        all_reduce.wait()
        agent.collective_done()
        agent.before_update(frame, Sentinels(1.0))
        agent.step_done(frame, load_seconds=0.0)


def host(job: str, address: str, size: int, ranks: range, elements: int, hosts: Barrier) -> None:
    # Hundreds of idle threads that poll would take the processor from the server.
    sys.setswitchinterval(1.0)
    grpc._common.MAXIMUM_WAIT_TIMEOUT = 60

    def compute_and_meet() -> None:
        time.sleep(STEP_SECONDS)
        hosts.wait()

    all_reduce = threading.Barrier(len(ranks), compute_and_meet)
    for rank in ranks:
        work = partial(train, Identity(job, job, rank, size), address, elements, all_reduce)
        threading.Thread(target=partial(bare.echo, address) if job == "bare" else work).start()


def main(job: str, address: str, *numbers: str) -> None:
    size, elements = map(int, numbers)
    shares = [range(size)[first : first + PER_PROCESS] for first in range(0, size, PER_PROCESS)]
    context = multiprocessing.get_context("fork")
    hosts = context.Barrier(len(shares))
    for ranks in shares:
        context.Process(target=host, args=[job, address, size, ranks, elements, hosts]).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
