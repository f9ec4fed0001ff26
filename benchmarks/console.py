"""How long commands take on a graph of 5,000 tensors, from the line sent to the text drawn."""

import statistics
from collections.abc import Iterator
from functools import partial

from benchmarks.figures import Figure, interleave, timed
from tests.support.fixtures import FIXTURES
from tests.support.processes import Lab

MOST_MILLISECONDS = 200
LINES = (
    "lt; lt -s dump_size -r; lt -n block -t Tanh; lt -f has_inf_or_nan; pt loss; ni loss -t; "
    "lo -r x; li -r loss; why loss; ri; ls; ps; lp; lp --by_line; eval sum(x); hist w; plot; "
    "workers; help"
)


def measure(lab: Lab, rounds: int) -> Iterator[Figure]:
    server = lab.server()
    lab.python(FIXTURES / "odd_graph.py", server.address, 1000)
    console = lab.console(server)

    def milliseconds(line: str) -> float:
        return 1000 * timed(lambda: str(console(line)))

    for line in ("wait", "step", "lt"):
        console(line)
    firsts = []
    for _ in range(5):  # Each new stop means a replay, and a new copy of the graph.
        console("stepi 1000")
        console("step")
        if console("wait")["stop"]["reason"] != "move":
            console("skip")
            console("step")
        firsts.append(milliseconds("lt"))
    name = "**console**, 5,000 tensors: the first `lt` at a new stop"
    yield Figure(name, statistics.median(firsts), " ms", most=MOST_MILLISECONDS)
    times = interleave({line: partial(milliseconds, line) for line in LINES.split("; ")}, 5)
    medians = {line: statistics.median(each) for line, each in times.items()}
    slowest = max(medians, key=medians.__getitem__)
    yield Figure(
        f"the median of {len(medians)} commands", statistics.median(medians.values()), " ms"
    )
    yield Figure(f"the slowest, `{slowest}`", medians[slowest], " ms", most=MOST_MILLISECONDS)
