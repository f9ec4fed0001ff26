"""What a large PyTorch step costs: memory at its peak, and time as the step grows."""

import statistics
from collections.abc import Iterator
from functools import partial

from benchmarks.figures import Figure, interleave, ratio
from benchmarks.trainer import Trainer
from tests.support.processes import Lab, Server, eventually

CYCLE = 3
"""Of this many steps, one has a NaN in the workloads that have any."""


def peak_memory(lab: Lab, rounds: int) -> Iterator[Figure]:
    for size, label in (("gigabytes-3", "3 GB of values"), ("batches-64", "64 micro-batches")):
        alone = _peak(lab, f"{size}-nan", "plain")
        name = f"**peak memory**, {label} ({alone / 1e6:.2g} GB alone)"
        yield Figure(f"{name}: healthy", _peak(lab, size, "armed") / alone, most=1.05)
        yield Figure("explaining a NaN", _peak(lab, f"{size}-nan", "armed") / alone, most=1.25)


def _peak(lab: Lab, size: str, variant: str) -> int:
    """Return the most kilobytes that a job held."""
    server = lab.server("--no-hold")
    trainer = Trainer(lab, "large", size, variant, server.address)
    for _ in range(2):
        trainer.train(1)
    (process,) = trainer.processes
    peak = trainer.peak_memory()
    if variant == "armed" and size.endswith("nan"):
        _require_named(lab, server)
    process.popen.stdin.close()
    process.wait()
    return peak


def _require_named(lab: Lab, server: Server) -> None:
    console = lab.console(server)
    found = eventually(lambda: console("findings")["findings"])[0]
    if (found["op"], found["evidence"]) != ("div", "replayed"):
        raise SystemExit(f"The NaN was not named: {found}")


def growth(lab: Lab, rounds: int) -> Iterator[Figure]:
    """A figure is how much our time grows at ten times the size, over how much the job's does."""
    for kind, amount, nan, steps, label in [
        ("weights", 500, "", 16, "a step with 5,000 weights"),
        ("ops", 2000, "", 16, "a step of 20,000 ops"),
        ("weights", 500, "-nan", CYCLE, "three steps with 5,000 weights, one explained"),
        ("ops", 2000, "-nan", CYCLE, "three steps of 20,000 ops, one explained"),
    ]:
        servers = {times: lab.server("--no-hold") for times in (1, 10)}
        trainers = {
            f"{variant}-{times}": Trainer(
                lab, "large", f"{kind}-{amount * times}{nan}", variant, server.address
            )
            for variant in ("plain", "armed")
            for times, server in servers.items()
        }
        for trainer in trainers.values():
            trainer.train(CYCLE if nan else 21)
        contenders = {name: partial(each.train, steps) for name, each in trainers.items()}
        seconds = interleave(contenders, min(rounds, 5 if nan else 11))
        small, large = (
            [a / b for a, b in zip(seconds[f"armed-{n}"], seconds[f"plain-{n}"], strict=True)]
            for n in servers
        )
        if nan:
            _require_named(lab, servers[10])
        took = statistics.median(seconds["armed-10"]) * (CYCLE if nan else 1)
        cost = f"{took:.2g} s, or {statistics.median(large):.3g}× the job's own"
        yield ratio(f"**growth**, {label} ({cost})", large, small, most=1)
        for trainer in trainers.values():
            trainer.processes[0].popen.stdin.close()
