"""Run the benchmarks, and print a Markdown table."""

import argparse
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

from benchmarks import (
    checks,
    console,
    diagnosis,
    footprint,
    large_graph,
    large_steps,
    overhead,
    scale,
    tracing,
    transfer,
)
from benchmarks.figures import Figure
from tests.support.processes import Lab

CASES: dict[str, Callable[[Lab, int], Iterator[Figure]]] = {
    **{name: partial(overhead.measure, name) for name in overhead.CASES},
    "finding": diagnosis.measure,
    "checks": checks.measure,
    "trace": tracing.measure,
    "traffic": footprint.traffic,
    "memory": footprint.memory,
    "peak memory": large_steps.peak_memory,
    "growth": large_steps.growth,
    "startup": footprint.startup,
    "console": console.measure,
    "transfer": transfer.measure,
    "large graph": large_graph.measure,
    "scale": scale.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by their first letters: {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=21, help="interleaved rounds per case")
    parser.add_argument("--turns", type=int, default=320, help="the same, for step times")
    args = parser.parse_args()
    chosen = [name for name in CASES if name.startswith(tuple(args.cases) or "")]
    if not chosen or min(args.rounds, args.turns) < 2:
        parser.error(f"give at least 2 rounds, and cases from: {', '.join(CASES)}")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}\n")
    print("| case | measured | spread | target |\n|---|---|---|---|")
    for name in chosen:
        with closing(Lab()) as lab:
            for figure in CASES[name](lab, args.turns if name in overhead.CASES else args.rounds):
                print(figure.row(), flush=True)


if __name__ == "__main__":
    main()
