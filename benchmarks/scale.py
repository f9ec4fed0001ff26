"""One server, and a job of 1,000 simulated workers."""

import resource
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing

import psutil

from benchmarks import bare, crowd
from benchmarks.figures import Figure, ratio, timed
from benchmarks.footprint import megabytes
from stepgate_common.transport.address import parse_address
from stepgate_common.transport.channels import open_channel
from tests.support.processes import Lab

WORKERS = 1000
ROUNDS = 7
RUNNING_SECONDS = 20
BROADCASTS = 5


def _bare_broadcasts() -> list[float]:
    """The two crowds do not fit two cores at once, so this floor is taken just before."""
    with closing(Lab()) as lab:
        address = bare.start(lab)
        crowd.start(lab, "bare", address, WORKERS)
        with open_channel(parse_address(address)) as channel:
            return [bare.broadcast(channel, WORKERS) for _ in range(ROUNDS + 2)][2:]


def measure(lab: Lab, rounds: int) -> Iterator[Figure]:
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    floor = _bare_broadcasts()
    server = lab.server()
    console, process = lab.console(server), psutil.Process(server.popen.pid)
    empty = megabytes(process.pid)
    crowd.start(lab, "crowd", server.address, WORKERS)
    held = console("wait")["stop"]["workers"].get("held", 0)
    yield Figure("**scale**: simulated workers held at once", held, "", least=WORKERS)

    console("continue -b")
    time.sleep(RUNNING_SECONDS / 4)
    process.cpu_percent()
    time.sleep(RUNNING_SECONDS)
    cores = process.cpu_percent() / 100
    yield Figure("the server's processor while they run", cores, " core", most=0.5)

    def all_held() -> None:
        if (states := console("pause")["stop"]["workers"]) != {"held": WORKERS}:
            raise SystemExit(f"Not every worker was held: {states}")

    actions: dict[str, Callable[[], object]] = {
        "`pause`, until all are held": all_held,
        "`workers`": lambda: str(console("workers")),
        "`diff`": lambda: str(console("diff w")),
    }
    times: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(ROUNDS):
        for name, action in actions.items():
            times[name].append(timed(action))
        console("continue -b")
        time.sleep(2)
    yield Figure("the server's memory", megabytes(process.pid), " MB", most=300)
    yield Figure("of that, per worker", (megabytes(process.pid) - empty) * 1000 / WORKERS, " kB")
    yield Figure("floor: one bare broadcast and its answers", statistics.median(floor), " s")
    for name, seconds in times.items():
        yield ratio(f"{name}, in bare broadcasts", seconds, floor, most=BROADCASTS)
