"""Bytes on the wire, memory over a long run, and time to start."""

import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import psutil

from benchmarks import tfdbg_server
from benchmarks.figures import Figure, interleave, ratio, timed
from benchmarks.overhead import armed_server
from benchmarks.trainer import Trainer
from stepgate_common.transport.address import parse_address
from tests.support.processes import STEPGATE, Lab, environment, eventually

FLAT_MEGABYTES = 2


class Meter:
    """A proxy on loopback that counts the bytes that pass, both ways."""

    def __init__(self, address: str) -> None:
        self.bytes = 0
        self._target = parse_address(address)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection((self._target.host, self._target.port))
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(2**20):
                self.bytes += len(data)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


def traffic(lab: Lab, rounds: int) -> Iterator[Figure]:
    for name, variant, address, steps, most in [
        ("**traffic** per step, graph-medium", "armed", armed_server(lab)[0], 300, 1000),
        ("peer: tfdbg looking for NaN", "tfdbg-nan", tfdbg_server.start(lab), 10, None),
    ]:
        meter = lab.own(Meter(address))
        trainer = Trainer(lab, "graph", "medium", variant, meter.address)
        trainer.train(20)
        before = meter.bytes
        trainer.train(steps)
        yield Figure(name, (meter.bytes - before) / steps, " B", most=most)


def memory(lab: Lab, rounds: int) -> Iterator[Figure]:
    for workload in ("graph", "pytorch"):
        server = lab.server("--no-hold")
        console = lab.console(server)
        lab.own(console.notices())
        trainer = Trainer(lab, workload, "small", "armed", server.address)
        processes = {"worker": trainer.processes[0], "server": server}
        sizes = []
        for done, total in ((0, 10_000), (10_000, 100_000)):
            trainer.train(total - done)
            eventually(lambda c=console, total=total: c("jobs")["jobs"][0]["step"] == total)
            sizes.append({n: megabytes(process.popen.pid) for n, process in processes.items()})
        for name in processes:
            label = f"**memory** growth from 10,000 steps to 100,000: {workload} {name}"
            yield Figure(label, sizes[1][name] - sizes[0][name], " MB", most=FLAT_MEGABYTES)


def megabytes(pid: int) -> float:
    return psutil.Process(pid).memory_info().rss / 1e6


def startup(lab: Lab, rounds: int) -> Iterator[Figure]:
    python = [sys.executable, "-c"]
    commands = {
        "floor": ([*python, "import numpy, grpc"], None),
        "`import stepgate`": ([*python, "import stepgate"], 1.5),
        "importing the agent too": ([*python, "import stepgate.agent.registry"], None),
        "`from stepgate import tf, tf_debug`": (
            [*python, "from stepgate import tf, tf_debug"],
            None,
        ),
        "`attach -c jobs`": ([STEPGATE, "attach", lab.server().address, "-c", "jobs"], 3),
    }
    run = partial(subprocess.run, check=True, capture_output=True, env=environment())
    contenders = {name: partial(timed, partial(run, line)) for name, (line, _) in commands.items()}
    times = interleave(contenders, min(rounds, 11))
    for name, (_, most) in list(commands.items())[1:]:
        label = f"**start-up** over `import numpy, grpc`: {name}"
        yield ratio(label, times[name], times["floor"], most=most)
