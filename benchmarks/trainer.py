"""A process that trains when told to: it reads a number of steps, and answers with their time."""

import importlib
import os
import re
import select
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.support.processes import ROOT, Lab, Process

ANSWER_SECONDS = 300
ONE_THREAD = {
    "OPENBLAS_NUM_THREADS": 1,
    "MKL_NUM_THREADS": 1,
    "TF_NUM_INTRAOP_THREADS": 1,
    "TF_NUM_INTEROP_THREADS": 1,
    "TF_CPP_MIN_LOG_LEVEL": 3,
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1",
}


def next_line(process: Process) -> str:
    """Return the next line that a child prints, or end the benchmark with its error."""
    pipe = process.popen.stdout
    if select.select([pipe], [], [], ANSWER_SECONDS)[0] and (line := pipe.readline().strip()):
        return line
    raise SystemExit(f"{process.popen.args} failed or hangs:\n{process.stderr}")


class Trainer:
    """The parent's end: one process for each rank."""

    def __init__(
        self,
        lab: Lab,
        workload: str,
        size: str,
        variant: str,
        address: str,
        ranks: int = 1,
    ) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
        self.processes = [
            lab.python(
                *("-m", __name__, workload, size, variant, address),
                env={
                    **ONE_THREAD,
                    **group,
                    "RANK": rank,
                    "WORLD_SIZE": ranks,
                },
                cwd=ROOT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank in range(ranks)
        ]

    def wait_until_built(self) -> None:
        self.begin(0)
        for process in self.processes:
            next_line(process)

    def peak_memory(self) -> int:
        """Return the most kilobytes that the first rank has held."""
        status = Path(f"/proc/{self.processes[0].popen.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1])

    def begin(self, steps: int) -> None:
        for process in self.processes:
            print(steps, file=process.popen.stdin, flush=True)

    def train(self, steps: int) -> float:
        """Return the seconds that one step took, on average."""
        self.begin(steps)
        return max(float(next_line(process)) for process in self.processes) / steps


def main(workload: str, size: str, variant: str, address: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Frameworks print.
    step = importlib.import_module(f"benchmarks.workloads.{workload}").build(size, variant, address)
    for line in sys.stdin:
        began = time.perf_counter()
        for _ in range(int(line)):
            step()
        print(time.perf_counter() - began, file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
