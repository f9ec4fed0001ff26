"""Step time when armed, over step time alone, beside each peer."""

import statistics
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial

from benchmarks import tfdbg_server
from benchmarks.figures import SETS, Figure, interleave, set_ratio, turn_ratio
from benchmarks.trainer import Trainer
from tests.support.processes import Console, Lab, eventually

TURN_SECONDS = 0.03
"""Short, so that the machine's speed changes little between one variant's turn and another's."""
_WARM_STEPS = 20
"""Imports, compilation, and the first steps, which are all sampled."""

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
    "graph-small": (1.12, [("armed over TensorFlow", "armed", "tensorflow", 0.75), *_TENSORFLOW]),
    "graph-medium": (1.02, [("armed over TensorFlow", "armed", "tensorflow", 1.25), *_TENSORFLOW]),
    "torch-small": (1.25, _TORCH),
    "torch-medium": (1.02, _TORCH),
    "torch-transformer": (1.02, _TORCH),
    "ddp-medium": (1.02, []),
    **{f"gpt-{name}": (1.03, _TORCH[:1]) for name in ("fsdp", "inductor", "trainer")},
    "gpt-tp": (1.03, []),  # `detect_anomaly` raises on its tensors.
    "jax-small": (1.3, _JAX),
    "jax-medium": (1.03, _JAX),
    "tensorflow-medium": (
        1.03,
        [("peer: `enable_check_numerics`", "check-numerics", "plain", None)],
    ),
    "keras-medium": (1.03, _KERAS),
    "keras-grouped": (1.03, _KERAS),
}
_TWO_RANKS = ("ddp-medium", "gpt-fsdp", "gpt-tp")
_MODULES = {
    "graph": "graph",
    "torch": "pytorch",
    "ddp": "pytorch",
    "gpt": "gpt",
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


def _one_set(case: str, variants: Iterable[str], turns: int) -> dict[str, list[float]]:
    """Start a process for each variant, and return its step time in each turn."""
    framework, size = case.split("-")
    with closing(Lab()) as lab:
        address, console = armed_server(lab)
        trainers = {
            variant: Trainer(
                lab,
                _MODULES[framework],
                size,
                variant,
                tfdbg_server.start(lab) if variant.startswith("tfdbg") else address,
                ranks=2 if case in _TWO_RANKS else 1,
            )
            for variant in dict.fromkeys(variants)
        }
        for trainer in trainers.values():
            trainer.train(_WARM_STEPS)
        contenders = {
            variant: partial(trainer.train, max(1, round(TURN_SECONDS / trainer.train(5))))
            for variant, trainer in trainers.items()
        }
        times = interleave(contenders, turns)
        (job,) = console("jobs")["jobs"]
        eventually(lambda: console("jobs")["jobs"][0]["step"] > _WARM_STEPS)
        if job["state"] != "running" or console("findings")["findings"]:
            raise SystemExit(f"The armed job did not simply train:\n{console('findings')}")
    return times


def measure(case: str, lab: Lab, turns: int) -> Iterator[Figure]:
    """Two processes differ by more than two turns do, so each set of turns has new ones."""
    target, others = CASES[case]
    peers = [name for row in others for name in row[1:3]]
    main, each = ["plain", "control", "armed"], max(2, turns // SETS)
    sets = [_one_set(case, main + ([] if n else peers), each) for n in range(SETS)]
    plain, armed = ([t for times in sets for t in times[name]] for name in ("plain", "armed"))
    alone = f"{statistics.median(plain) * 1000:.3g} ms alone"
    # A median leaves out what is done in few steps, such as a sample of the layers.
    total = f"{sum(armed) / sum(plain):.2f}× over all turns"
    yield set_ratio(f"**{case}** ({alone}; {total})", sets, "armed", "plain", most=target)
    yield set_ratio("control: plain over plain", sets, "control", "plain")
    for label, variant, baseline, most in others:
        yield turn_ratio(label, sets[0][variant], sets[0][baseline], most=most)
