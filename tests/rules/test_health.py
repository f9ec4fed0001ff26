"""The health checks, on a small frame and through a console."""

import numpy as np
import pytest

from stepgate.agent.health import Health
from stepgate.agent.interface import LiveFrame
from stepgate_client import CommandError
from stepgate_common.control.checks import CHECKS
from stepgate_common.errors import UnsupportedError
from stepgate_common.frame import Node, Output, Role
from stepgate_protos.v1 import worker_pb2 as pb
from tests.support.toy import ToyJob

HEALTHY = {
    "w": np.ones((2, 3)),
    "b": np.full(3, 1e-3),
    "relu": np.array([[0.0, 1, 0], [2, 0, 0]]),
    "tanh": np.array([[0.1, -1, 0.5], [0.3, 1, 0]]),
    "back": np.full((2, 3), 1e9),
    "w.grad": np.full((2, 3), 0.1),
    "b.grad": np.zeros(3),
}
KINDS = {
    "w": ("Variable", Role.VARIABLE, []),
    "b": ("Variable", Role.VARIABLE, []),
    "relu": ("relu_", Role.FORWARD, []),
    "tanh": ("Tanh", Role.FORWARD, []),
    "back": ("MatMul", Role.BACKWARD, []),
    "w.grad": ("Gradient", Role.COLLECTIVE, ["back"]),
    "b.grad": ("Gradient", Role.BACKWARD, []),
}


class Frame(LiveFrame):
    def __init__(self, changes=()):
        self.values = HEALTHY | dict(changes)

    def nodes(self):
        return [Node(name, *kind, [Output(name, "float64", None)]) for name, kind in KINDS.items()]

    def read(self, tensor):
        return self.values[tensor]

    def weight_names(self):
        return ["w", "b"]

    def sample_weight(self, name, limit):
        return self.values[name].ravel()


def health(*names, threshold=""):
    checks = Health()
    wanted = [pb.Breakpoint(id=n, check=name, condition=threshold) for n, name in enumerate(names)]
    checks.follow(pb.Directive(breakpoints=wanted))
    return checks


def hits(checks, losses):
    found = ((step, checks.before_update(Frame(), loss, {})) for step, loss in enumerate(losses))
    return {step: hit[0][0].detail for step, hit in found if hit}


def test_a_healthy_step_passes_every_check():
    checks = health(*CHECKS)
    assert checks.before_update(Frame(), 1.0, {}) == []
    assert checks.after_update(Frame({"w": HEALTHY["w"] * 1.01, "b": HEALTHY["b"] * 2})) == []


@pytest.mark.parametrize(
    ("name", "tensor", "value", "words"),
    [
        ("vanishing_gradients", "w.grad", 1e-9, "w.grad has norm 2.449e-09 < 1e-06"),
        ("exploding_gradients", "w.grad", 1e4, "w.grad has norm 2.449e+04 > 1000"),
        ("dead_activations", "relu", 0, "relu has 100.0% dead units > 90%"),
        ("saturated_activations", "tanh", -0.999, "tanh has 100.0% at its limits > 90%"),
    ],
)
def test_a_hit_shows_the_value_beside_the_threshold(name, tensor, value, words):
    frame = Frame({tensor: np.full((2, 3), value, float)})
    ((stop, node),) = health(name).before_update(frame, 1.0, {})
    assert (stop.detail, node.name) == (f"{name}: {words}", tensor)


def test_a_unit_is_dead_only_if_it_is_zero_for_the_whole_batch():
    assert health("dead_activations", threshold="0.4").before_update(Frame(), 1.0, {}) == []
    ((stop, _),) = health("dead_activations", threshold="0.3").before_update(Frame(), 1.0, {})
    assert "33.3% dead units > 30%" in stop.detail


@pytest.mark.parametrize("seen_late", [False, True])
def test_update_ratio(seen_late):
    checks, moved = health("update_ratio"), Frame({"w": HEALTHY["w"] * 1.5})
    checks.before_update(Frame(), 1.0, {})
    assert checks.after_update(Frame()) == []
    checks.before_update(moved if seen_late else Frame(), 1.0, {})
    assert (
        checks.after_update(moved)[0][0].detail == "update_ratio: w moved by 0.5 of its norm > 0.1"
    )


def test_loss_spike():
    assert hits(health("loss_spike"), [100, *[2] * 20, 9, 12, 2]) == {
        22: "loss_spike: the loss 12 is 6 times its median of 2 > 5"
    }
    assert list(hits(health("loss_spike"), [*[-2] * 20, -30, 1, 7])) == [22]


def test_loss_not_falling():
    falling = [0.97**step for step in range(100)]
    assert hits(health("loss_not_falling", threshold="20"), falling) == {}
    assert list(hits(health("loss_not_falling", threshold="20"), [1.0] * 50)) == [24, 44]


def test_a_check_that_cannot_see_says_so_once():
    class Blind(Frame):
        def nodes(self):
            raise UnsupportedError("This step is compiled.")

    checks = health("dead_activations")
    assert "cannot be tested here" in checks.before_update(Blind(), 1.0, {})[0][0].detail
    assert checks.before_update(Blind(), 1.0, {}) == []


def test_a_check_stops_the_job_and_is_no_finding(lab, address, console):
    def batch(rank, step):
        return np.array([2.0 + rank, 1e30 if step == 4 else 3.0 + step])

    lab.own(ToyJob(address, ranks=2, batch=batch))
    console("wait")
    assert all(name in console("help break")["description"] for name in CHECKS)
    for bad in ("exploding_gradients lots", "dead_activations 150%", "loss_spike nan"):
        with pytest.raises(CommandError, match="The threshold of"):
            console(f"break {bad}")
    console("break Exploding-Gradients 50")
    stop = console("continue")["stop"]
    assert (stop["reason"], stop["step"], stop["op"]) == ("breakpoint", 4, "reduced")
    assert stop["detail"].endswith("reduced:0 has norm 69.08 > 50")
    assert console("findings")["findings"] == []
