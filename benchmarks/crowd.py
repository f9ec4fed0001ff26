"""Many simulated workers in one process: each has the real agent, and its own connection."""

import sys
import threading
import time

import numpy as np

from benchmarks import bare
from stepgate.agent.agent import Agent
from stepgate.agent.identity import Identity
from stepgate.agent.seam import Sentinels
from stepgate_protos.address import parse_address
from stepgate_protos.frame import Array
from tests.support.processes import ROOT, Lab, Process
from tests.support.toy import ToyFrame

STEP_SECONDS = 0.25
PER_PROCESS = 125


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


def start(lab: Lab, job: str, address: str, size: int, elements: int = 64) -> list[Process]:
    """Start `size` workers with weights of so many elements. The job "bare" only echoes."""
    return [
        lab.python("-m", __name__, job, address, size, first, elements, cwd=ROOT)
        for first in range(0, size, PER_PROCESS)
    ]


def train(job: str, address: str, size: int, rank: int, elements: int) -> None:
    agent = Agent([parse_address(address)], Identity(job, job, rank, size, "crowd.py"), "toy")
    values = {"w": np.ones(elements), "x": np.zeros(2)}
    frame = ReplicaFrame(values, {})
    while True:
        values["x"][:] = rank, agent.step
        agent.run(frame)
        # All ranks end a step on the same tick of the clock, as an all-reduce would have them.
        time.sleep(STEP_SECONDS - time.time() % STEP_SECONDS)
        agent.before_update(frame, Sentinels(1.0))
        agent.step_done(frame, load_seconds=0.0)


def main(job: str, address: str, *numbers: str) -> None:
    size, first, elements = map(int, numbers)
    for rank in range(first, min(size, first + PER_PROCESS)):
        work = (
            (bare.echo, [address])
            if job == "bare"
            else (train, [job, address, size, rank, elements])
        )
        threading.Thread(target=work[0], args=work[1]).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
