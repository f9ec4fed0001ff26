"""What `stepgate trace` costs: the time of a traced step, and the job's memory at its peak."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.figures import Figure, interleave, ratio
from benchmarks.trainer import Trainer
from stepgate_common.traces.files import files_in
from tests.support.processes import Lab

STEPS = 3
"""In each round. A trace has at most 1,000."""


def measure(lab: Lab, rounds: int) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        trainers = {
            variant: Trainer(lab, "pytorch", "transformer", variant, folder)
            for variant in ("plain", "control", "traced")
        }
        for trainer in trainers.values():
            trainer.train(STEPS)
        times = interleave({n: partial(t.train, STEPS) for n, t in trainers.items()}, rounds)
        if len(files := files_in(Path(folder))) != STEPS * (rounds + 1):
            raise SystemExit(f"Only {len(files)} steps were traced.")
        size = files[1][0].stat().st_size
    yield ratio("**a traced step** of the transformer", times["traced"], times["plain"], most=3)
    yield ratio("control: plain over plain", times["control"], times["plain"])
    plain, traced = (trainers[name].peak_memory() for name in ("plain", "traced"))
    yield Figure(f"its peak memory ({plain / 1e3:.0f} MB alone)", traced / plain, most=1.1)
    yield Figure("its file, for each step", size / 1e3, " kB")
