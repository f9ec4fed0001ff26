"""Step time when armed, over step time alone, beside each peer."""

import statistics
from collections.abc import Iterator
from functools import partial

from benchmarks import tfdbg_server
from benchmarks.figures import Figure, interleave, ratio
from benchmarks.trainer import Trainer
from tests.support.processes import Console, Lab, eventually

ROUND_SECONDS = 0.3
"""Longer than the agent's batch interval, so that every round pays for sending summaries."""

# Each case's target, and its other comparisons: (label, variant, baseline, target).
_TENSORFLOW = [
    ("peer: hand-written numpy over TensorFlow", "numpy", "tensorflow", None),
    ("peer: tfdbg looking for NaN, over TensorFlow", "tfdbg-nan", "tensorflow", None),
    ("peer: tfdbg watching nothing, over TensorFlow", "tfdbg-idle", "tensorflow", None),
]
_TORCH = [
    ("peer: `detect_anomaly`", "anomaly", "plain", None),
    ("floor: a bare gradient check", "bare-check", "plain", None),
]
_JAX = [("peer: `jax_debug_nans`", "debug-nans", "plain", None)]
_KERAS = [("peer: `TerminateOnNaN`", "terminate-on-nan", "plain", None)]
CASES = {
    "graph-small": (1.15, [("armed over TensorFlow", "armed", "tensorflow", 0.75), *_TENSORFLOW]),
    "graph-medium": (1.02, [("armed over TensorFlow", "armed", "tensorflow", 1.25), *_TENSORFLOW]),
    "torch-small": (1.25, _TORCH),
    "torch-medium": (1.03, _TORCH),
    "torch-transformer": (1.07, _TORCH),
    "ddp-medium": (1.05, []),
    "jax-small": (1.3, _JAX),
    "jax-medium": (1.03, _JAX),
    "tensorflow-medium": (
        1.03,
        [("peer: `enable_check_numerics`", "check-numerics", "plain", None)],
    ),
    "keras-medium": (1.03, _KERAS),
    "keras-grouped": (1.03, _KERAS),
}
_MODULES = {
    "graph": "graph",
    "torch": "pytorch",
    "ddp": "pytorch",
    "jax": "jitted",
    "tensorflow": "tape",
    "keras": "fit",
}


def armed_server(lab: Lab) -> tuple[str, Console]:
    """A server that holds no new job. While a console follows it, a NaN stops the job."""
    server = lab.server("--no-hold")
    console = lab.console(server)
    lab.own(console.notices())
    return server.address, console


def measure(case: str, lab: Lab, rounds: int) -> Iterator[Figure]:
    framework, size = case.split("-")
    target, others = CASES[case]
    address, console = armed_server(lab)
    variants = ["plain", "control", "armed", *(name for row in others for name in row[1:3])]
    peer = tfdbg_server.start(lab) if framework == "graph" else ""
    trainers = {
        variant: Trainer(
            lab,
            _MODULES[framework],
            size,
            variant,
            peer if variant.startswith("tfdbg") else address,
            ranks=2 if framework == "ddp" else 1,
        )
        for variant in dict.fromkeys(variants)
    }
    contenders = {}
    for trainer in trainers.values():
        trainer.train(20)  # Imports, compilation, and the first steps, which are all sampled.
    for variant, trainer in trainers.items():
        contenders[variant] = partial(
            trainer.train, max(3, round(ROUND_SECONDS / trainer.train(10)))
        )
    times = interleave(contenders, rounds)

    (job,) = console("jobs")["jobs"]
    eventually(lambda: console("jobs")["jobs"][0]["step"] > 30)
    if job["state"] != "running" or console("findings")["findings"]:
        raise SystemExit(f"The armed job did not simply train:\n{console('findings')}")
    alone = f"{statistics.median(times['plain']) * 1000:.3g} ms alone"
    yield ratio(f"**{case}**, armed ({alone})", times["armed"], times["plain"], most=target)
    yield ratio("control: plain over plain", times["control"], times["plain"])
    for label, variant, baseline, most in others:
        yield ratio(label, times[variant], times[baseline], most=most)
