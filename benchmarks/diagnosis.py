"""How long a NaN takes to become a finding, in steps of the same job: the GPT under FSDP2."""

import statistics
import time
from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.overhead import armed_server
from benchmarks.trainer import Trainer
from tests.support.processes import Lab

MOST_JOBS = 3


def _one_job(lab: Lab, bad_step: int) -> tuple[float, float]:
    """Return the time of a healthy step, and that from the bad step's start to its finding."""
    address, console = armed_server(lab)
    trainer = Trainer(lab, "gpt", "faulty", "armed", address, ranks=2)
    trainer.train(bad_step // 2)
    step = trainer.train(bad_step - bad_step // 2)
    began = time.perf_counter()
    trainer.begin(1)
    (finding,) = console("wait")["findings"]
    taken = time.perf_counter() - began
    if (finding["rank"], finding["step"], finding["op"]) != (1, bad_step, "div"):
        raise SystemExit(f"The NaN was not named: {finding}")
    console("abort")
    return step, taken


def measure(lab: Lab, rounds: int) -> Iterator[Figure]:
    from benchmarks.workloads.gpt import BAD_STEP

    jobs = [_one_job(lab, BAD_STEP) for _ in range(min(rounds, MOST_JOBS))]
    steps = sorted(taken / step for step, taken in jobs)
    seconds = statistics.median(taken for _, taken in jobs)
    name = f"**from a NaN to its finding**, gpt-fsdp ({seconds:.2g} s)"
    yield Figure(name, statistics.median(steps), " steps", (steps[0], steps[-1]), most=5)
    peer = Trainer(lab, "gpt", "faulty", "anomaly", "", ranks=2)
    peer.wait_until_built()
    rerun = peer.train(BAD_STEP) * BAD_STEP / statistics.median(step for step, _ in jobs)
    yield Figure(f"peer: rerunning {BAD_STEP} steps under `detect_anomaly`", rerun, " steps")
