"""What the checks for silent faults add to a job, from its first step."""

import statistics
from collections.abc import Iterator
from functools import partial

from benchmarks.figures import Figure, interleave
from benchmarks.overhead import armed_server
from benchmarks.trainer import Trainer
from tests.support.processes import Lab

STEPS, EARLY_STEPS = 1000, 16
"""The scanned passes all lie among the early steps."""


def measure(lab: Lab, rounds: int) -> Iterator[Figure]:
    """The processes take turns at each step. The early ones count in full, the rest by a median."""
    variants = {"checked": "armed", "unchecked": "unchecked", "control": "unchecked"}
    trainers = {
        name: Trainer(lab, "pytorch", "medium", variant, armed_server(lab)[0])
        for name, variant in variants.items()
    }
    for trainer in trainers.values():
        trainer.wait_until_built()
    times = interleave({name: partial(each.train, 1) for name, each in trainers.items()}, STEPS)
    base = times["unchecked"]
    late = statistics.median(base[EARLY_STEPS:]) * (STEPS - EARLY_STEPS)

    def whole_job(name: str) -> float:
        turns = zip(times[name][EARLY_STEPS:], base[EARLY_STEPS:], strict=True)
        slowing = statistics.median(own / other for own, other in turns)
        return sum(times[name][:EARLY_STEPS]) + slowing * late

    for label, name, most in [
        (f"**the checks for silent faults**, over {STEPS:,} steps of torch-medium", "checked", 1.0),
        ("control: without them, over the same", "control", None),
    ]:
        yield Figure(label, 100 * (whole_job(name) / whole_job("unchecked") - 1), "%", most=most)
