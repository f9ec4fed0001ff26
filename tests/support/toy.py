"""A toy adapter: threads that train through the real agent and real gRPC, with no framework."""

import secrets
import threading

import numpy as np

from stepgate.agent.agent import Agent
from stepgate.agent.identity import Identity
from stepgate.agent.interface import LiveFrame, Sentinels, Verdict
from stepgate_common.frame import Location, Node, Output, Role, RunInfo
from stepgate_common.tensors.stats import has_non_finite
from stepgate_common.transport.address import parse_address
from tests.support.processes import DEADLINE

OPS = [
    ("x", "Placeholder", Role.INPUT, []),
    ("w", "Variable", Role.VARIABLE, []),
    ("layer/log", "Log", Role.FORWARD, ["x"]),
    ("loss", "Dot", Role.FORWARD, ["layer/log", "w"]),
    ("grad", "Identity", Role.BACKWARD, ["layer/log"]),
    ("reduced", "AllReduce", Role.COLLECTIVE, ["grad"]),
]


class ToyFrame(LiveFrame):
    def __init__(self, values, extra):
        self.info = RunInfo(["loss:0"], ["x:0"], training=True, loss="loss:0")
        self.values = values
        self.ops = {
            name: Node(
                name,
                kind,
                role,
                [f"{source}:0" for source in inputs],
                [Output(f"{name}:0", "float64", None)],
                stack=(Location(__file__, line, "train"),),
            )
            for line, (name, kind, role, inputs) in enumerate(OPS, start=1)
        }
        for name, value in extra.items():
            output = Output(f"{name}:0", str(value.dtype), value.shape)
            self.ops[name] = Node(name, "Const", Role.CONSTANT, outputs=[output])
            values[name] = value

    def nodes(self):
        for name, node in self.ops.items():
            node.why_not = "" if name in self.values else "it has not run yet"
        return list(self.ops.values())

    def read(self, tensor):
        return np.asarray(self.values[tensor.removesuffix(":0")])

    def write(self, tensor, value, *, dry_run=False):
        if not dry_run:
            self.values[tensor.removesuffix(":0")] = value


class ToyJob:
    """`ranks` threads that average gradients at a barrier. `batch(rank, step)` gives x."""

    def __init__(self, address, ranks=1, steps=10**9, batch=None, extra=None, name="toy", **agent):
        self.weights = [np.zeros(2) for _ in range(ranks)]
        self._steps, self._extra = steps, extra or {}
        self._batch = batch or (lambda rank, step: np.array([2.0 + rank, 3.0 + step % 7]))
        self._barrier, self._shares = threading.Barrier(ranks), [None] * ranks
        launch, addresses = secrets.token_hex(4), [parse_address(address)]
        self.agents = [
            Agent(addresses, Identity(name, launch, rank, ranks, "toy.py"), "toy", **agent)
            for rank in range(ranks)
        ]
        self._threads = [
            threading.Thread(target=self._train, args=[rank], daemon=True) for rank in range(ranks)
        ]
        for thread in self._threads:
            thread.start()

    def finish(self):
        """Wait for the job to end, and return each rank's weights."""
        for thread in self._threads:
            thread.join(DEADLINE)
            assert not thread.is_alive(), "the job hangs"
        return self.weights

    def end(self):
        self._barrier.abort()
        for agent in self.agents:
            agent.close()
            agent._protocol.disarm()

    def _all_reduce(self, rank, share):
        self.agents[rank].collective("all_reduce")
        self._shares[rank] = share
        self._barrier.wait()
        mean = np.mean(self._shares, axis=0)
        self._barrier.wait()
        self.agents[rank].collective_done()
        return mean

    def _train(self, rank):
        try:
            with np.errstate(all="ignore"):
                for step in range(self._steps):
                    self._step(rank, step)
        except threading.BrokenBarrierError:
            pass
        self.agents[rank].close()

    def _step(self, rank, step):
        agent, values = self.agents[rank], {"w": self.weights[rank]}
        frame = ToyFrame(values, self._extra)
        agent.run(frame)
        kernels = {
            "x": lambda: self._batch(rank, step),
            "w": lambda: values["w"],
            "layer/log": lambda: np.log(values["x"]),
            "loss": lambda: values["layer/log"] @ values["w"],
            "grad": lambda: values["layer/log"],
            "reduced": lambda: self._all_reduce(rank, values["grad"]),
        }
        for name, kernel in kernels.items():
            values[name] = kernel()
            if agent.wants_ops:
                agent.op(frame, frame.ops[name])
        bad = [f"{name}:0" for name in ("loss", "reduced") if has_non_finite(frame.read(name))]
        if agent.before_update(frame, Sentinels(float(values["loss"]), bad)) is Verdict.APPLY:
            values["w"] = values["w"] - 0.01 * values["reduced"]
        agent.set_epoch((step + 1) // 10)
        agent.step_done(frame)
        self.weights[rank] = values["w"]
