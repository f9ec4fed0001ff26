"""The first bad primitive, wherever in the jaxpr it is."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.fixtures import line_of

pytestmark = pytest.mark.frameworks
HERE = Path(__file__)
BAD_STEP = 2


def batch(step, planted=0.0):
    x = np.arange(1.0, 13.0, dtype=np.float32).reshape(4, 3) / 8
    if step == BAD_STEP:
        x[2, 1] = planted
    return x


def training(loss_fn, planted=0.0, **options):
    def step(params, x):
        loss, grads = jax.value_and_grad(loss_fn)(params, x)
        return jax.tree.map(lambda w, g: w - 0.01 * g, params, grads), loss

    def train(watch):
        params, watched = {"w": jnp.ones(3)}, watch(jax.jit(step, **options))
        for number in range(4):
            params, _ = watched(params, batch(number, planted))
        return params

    return train


def in_jit(params, x):
    inner = jax.jit(lambda x: jnp.log(x * params["w"]))  # line: jit
    return inner(x).sum()


def in_scan(params, x):
    def turn(total, row):
        return total + jnp.log(row * params["w"]).sum(), row  # line: scan

    return lax.scan(turn, 0.0, x, reverse=True)[0]


def in_nested_loops(params, x):
    def row(carry, values):
        def cell(state):
            return state[0] + 1, state[1] + 1 / values[state[0]]  # line: while

        # The Inf reaches the first carry only a turn after it is made.
        return (carry[0] + carry[1], lax.while_loop(lambda s: s[0] < 3, cell, (0, 0.0))[1]), None

    return lax.scan(row, (0.0, 0.0), x)[0][0] * params["w"].sum()


def in_cond(params, x):
    def risky(x):
        return jnp.log(x * params["w"]).sum()  # line: cond

    return lax.cond(x.min() < 0.1, risky, lambda x: (x * params["w"]).sum(), x)


@jax.custom_jvp
def softened(x):
    return jnp.log(x)  # line: custom_jvp


softened.defjvp(lambda x, dx: (softened(*x), dx[0]))


@jax.custom_vjp
def passed(x):
    return x


passed.defvjp(lambda x: (x, x), lambda x, g: (g / x,))  # line: rule


def in_custom_vjp(params, x):
    return passed(x * params["w"]).sum()  # line: custom_vjp


def in_remat(params, x):
    return jax.checkpoint(lambda w: jnp.log(x * w).sum())(params["w"])  # line: remat


def in_derivative(params, x):
    return jnp.sqrt(x * params["w"]).sum()  # line: sqrt


def past_a_mask(params, x):
    scores = jnp.where(jnp.tri(4, 3, dtype=bool), x * params["w"], -jnp.inf)
    harmless = jnp.where(x > 1, jnp.log(x - 1), 0).sum()
    return jax.nn.softmax(scores)[1, 0] + harmless + jnp.log(x).sum()  # line: mask


CASES = {
    "jit": (in_jit, "log", "forward"),
    "scan": (in_scan, "scan/log", "forward"),
    "while": (in_nested_loops, "scan/while/div", "forward"),
    "cond": (in_cond, "branch_1/log", "forward"),
    "custom_jvp": (lambda p, x: softened(x * p["w"]).sum(), "log", "forward"),
    "custom_vjp": (in_custom_vjp, "div", "backward"),
    "remat": (in_remat, "log", "forward"),
    "sqrt": (in_derivative, "div", "backward"),
    "mask": (past_a_mask, "log_1", "forward"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_first_bad_primitive_is_named_with_its_phase_and_line(start, case):
    loss_fn, op, phase = CASES[case]
    job = start(training(loss_fn))
    finding = job.first_fault()
    assert finding["op"].endswith(op), finding
    assert (finding["step"], finding["phase"], finding["evidence"]) == (BAD_STEP, phase, "replayed")
    # Newer releases of JAX give the line of a custom_vjp's backward rule, and not of its call.
    marks = [case, "rule"] if case == "custom_vjp" else [case]
    assert finding["line"] in [line_of(HERE, mark) for mark in marks]
    job("skip")
    assert np.isfinite(job.finish()["w"]).all()


def test_a_bad_input_is_blamed_even_if_the_state_was_donated(start):
    finding = start(training(in_jit, np.nan, donate_argnums=0)).first_fault()
    assert (finding["op"], finding["phase"], finding["step"]) == ("x", "input", BAD_STEP)


def test_a_nan_in_the_optimizer_is_an_update_fault(start):
    def step(w, x):
        loss, grad = jax.value_and_grad(lambda w: (x[2] * w).sum())(w)
        return w - grad / jnp.abs(grad), loss  # line: update

    def train(watch):
        w, watched = jnp.ones(3), watch(jax.jit(step))
        for number in range(4):
            w, _ = watched(w, batch(number))

    finding = start(train).first_fault()
    seen = finding["op"], finding["phase"], finding["step"], finding["line"]
    assert seen == ("update/div", "update", BAD_STEP, line_of(HERE, "update"))


def test_a_replay_prints_nothing_again(start):
    calls = []

    def loss_fn(params, x):
        def turn(total, row):
            jax.debug.callback(calls.append, row)
            return total + jnp.log(row * params["w"]).sum(), None

        return lax.scan(turn, 0.0, x)[0]

    job = start(training(loss_fn))
    finding = job.first_fault()
    assert str(job(f"ni -a {finding['op']}")).split()[-2:] == ["turn", "2"]
    job.finish()
    jax.effects_barrier()
    assert len(calls) == 4 * 4


def test_a_step_with_a_side_effect_is_not_replayed(start):
    from jax.experimental import io_callback

    calls = []

    def fetch(x):
        calls.append(1)
        return x

    job = start(training(lambda params, x: in_jit(params, io_callback(fetch, x, x))))
    finding = job.first_fault()
    assert "io_callback has a side effect" in finding["message"] and not finding["op"]
    job.finish()
    assert len(calls) == 4


def test_values_past_the_limit_are_made_again_when_wanted(start, monkeypatch):
    monkeypatch.setattr("stepgate.adapters.compiled.replay_values.MAX_KEPT_BYTES", 100)
    job = start(training(in_derivative))
    assert job.first_fault()["line"] == line_of(HERE, "sqrt")
    assert np.array_equal(
        job.console.tensor("in_derivative/sqrt")[0],
        np.sqrt(batch(0)[0] * job.console.tensor("params/w")),
    )
