"""The forms that a training step takes, and what a console can do to one."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from stepgate_client import CommandError

pytestmark = pytest.mark.frameworks
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01))
X = np.linspace(0.5, 2, 12, dtype=np.float32).reshape(4, 3)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class TrainState:
    params: dict
    moments: tuple
    best: jax.Array


def loss_fn(params, x, key, rate):
    kept = jax.random.bernoulli(key, 1 - rate, x.shape)
    prediction = jax.nn.relu(jnp.log(x) * kept @ params["dense"]["w"] + params["dense"]["b"])
    error = jnp.mean((prediction - 1) ** 2)
    return error + 1e-3 * jnp.sum(params["dense"]["w"] ** 2), (error, prediction)


def full_step(state, rate, key, *, x, scale=1.0):
    key, draw = jax.random.split(key)
    (total, (error, prediction)), grads = jax.value_and_grad(loss_fn, has_aux=True)(
        state.params, x * scale, draw, rate
    )
    updates, moments = OPTIMIZER.update(grads, state.moments, state.params)
    state = TrainState(optax.apply_updates(state.params, updates), moments, state.best)
    accuracy = jnp.mean(prediction > 0.5)
    return (optax.tree.norm(grads), accuracy, error, total, prediction, grads), key, state


PLAIN = jax.jit(full_step, static_argnums=1)
DONATING = jax.jit(full_step, static_argnums=1, donate_argnames="state")


def training(step=PLAIN, bad_step=None, steps=6, **options):
    def train(watch):
        params = {"dense": {"w": jnp.eye(3) + 0.1, "b": jnp.zeros(3)}}
        state, key = (
            TrainState(params, OPTIMIZER.init(params), jnp.array(jnp.inf)),
            jax.random.key(0),
        )
        watched = watch(step, **options)
        for number in range(steps):
            x = X * (number != bad_step)
            _, key, state = watched(state, 0.25, key, x=x, scale=1.0 + number)
        return [np.asarray(leaf) for leaf in jax.tree.leaves((state, jax.random.key_data(key)))]

    return train


def undebugged(train):
    return train(lambda step, **options: step)


def assert_same(first, second):
    assert [a.tobytes() for a in first] == [b.tobytes() for b in second]


def types_of(job):
    return {row["name"]: row["type"] for row in job("lt --all")["tensors"]}


@pytest.mark.parametrize("step", [PLAIN, DONATING])
def test_looking_inside_changes_no_bit(start, step):
    job = start(training(step))
    assert job("stepi 3")["stop"]["step"] == 0
    job("watch state/params/dense/w")
    job("break loss_fn/dot_general")
    assert job("continue")["stop"]["op"] == "loss_fn/dot_general"
    job("delete 2")
    job("step 3")
    assert "state/params/dense/w" in str(job("plot state/params/dense/w"))
    assert_same(job.finish(), undebugged(training(step)))


def test_the_state_and_the_loss_are_found_among_the_results(start):
    job = start(training())
    job("step")
    kinds = types_of(job)
    assert {name for name, kind in kinds.items() if kind == "input"} == {"x", "scale"}
    variables = {name for name, kind in kinds.items() if kind == "variable"}
    assert {"key", "state/best", "state/moments/1/0/mu/dense/w"} < variables
    assert {"result/0/2", "result/0/4", "result/0/5/dense/w", "new/key"} < set(kinds)
    assert "result/0/3" not in kinds
    assert job.console.tensor("loss") > job.console.tensor("result/0/2")


def test_lookalike_arguments_are_told_apart(start):
    @jax.jit
    def step(x, w, velocity, rate):
        def loss_fn(w):
            return jnp.sum((x + x * w) ** 2), x + x * w

        (loss, output), grad = jax.value_and_grad(loss_fn, has_aux=True)(w)
        velocity = 0.9 * velocity + grad
        return rate * 0.5, output, velocity, loss, w - rate * velocity

    job = start(lambda watch: watch(step)(X[0], X[1], X[2], 0.1))
    job("step")
    rate, _, velocity, loss, w = step(X[0], X[1], X[2], 0.1)
    for name, value in {
        "rate": rate,
        "velocity": velocity,
        "loss": loss,
        "w": w,
        "x": X[0],
    }.items():
        assert np.array_equal(job.console.tensor(name), value), name


def test_a_function_that_updates_nothing_is_a_run_and_not_a_step(start):
    grads_of = jax.jit(jax.value_and_grad(lambda p: jnp.sum(p["w"] ** 2)))

    @functools.partial(jax.jit, static_argnames="train")
    def step(params, train):
        loss, grads = grads_of(params)
        return ({"w": params["w"] - 0.1 * grads["w"]} if train else params), loss

    def train(watch):
        params, watched, gradient = {"w": jnp.ones(2)}, watch(step), watch(grads_of)
        for _ in range(3):
            gradient(params)
            watched(params, train=False)
            params, _ = watched(params, train=True)

    stop = start(train)("step 2")["stop"]
    assert (stop["step"], stop["run"]) == (2, 6)


def test_donated_state_past_the_budget_is_not_copied_and_the_finding_says_so(start, monkeypatch):
    monkeypatch.setattr("stepgate.adapters.jax.tracing.MAX_COPIED_BYTES", 8)
    job = start(training(DONATING, bad_step=3))
    finding = job.first_fault()
    assert (finding["step"], finding["evidence"], finding["op"]) == (3, "observed", None)
    assert "donated" in finding["message"] and "copy_donated=True" in finding["fix"]
    with pytest.raises(CommandError, match="update has begun"):
        job("skip")


def test_a_skipped_step_leaves_the_state_and_moves_the_key_on(start):
    job = start(training(DONATING, bad_step=3, steps=4))
    assert job.first_fault()["op"] == "loss_fn/log"
    job("skip")
    *state, key = job.finish()
    assert_same(state, undebugged(training(steps=3))[:-1])
    assert_same([key], undebugged(training(steps=4))[-1:])


@pytest.mark.parametrize("step", [PLAIN, DONATING])
def test_a_mended_input_runs_the_step_again(start, step):
    job = start(training(step, bad_step=3, copy_donated=True))
    job.first_fault()
    with pytest.raises(CommandError, match="runs as a whole"):
        job("set loss_fn/log = 0")
    job("set x = 1")
    assert np.isfinite(job.console.tensor("loss"))
    assert all(np.isfinite(leaf).all() for leaf in job.finish()[:2])


def test_a_weight_is_set_at_a_gate_with_no_new_compilation(start):
    job = start(training(steps=3))
    job("step 2")
    compiled = PLAIN._cache_size()
    with pytest.raises(CommandError, match="is over"):
        job("set x = 1")
    job("set state/params/dense/b = 7")
    job("set key = 5")
    assert np.allclose(job.finish()[0], 7, atol=0.1) and PLAIN._cache_size() == compiled


def test_a_plain_function_is_checked_but_never_called_twice(start):
    calls = []

    def step(state, rate, key, **batch):
        calls.append(1)
        metrics, key, state = PLAIN(state, rate, key, **batch)
        return {"loss": metrics[3]}, key, state

    job = start(training(step, bad_step=3))
    finding = job.first_fault()
    assert finding["step"] == 3 and "directly around the jit" in finding["fix"]
    job("skip")
    assert np.isfinite(job.finish()[0]).all() and len(calls) == 6


def test_a_plain_function_that_writes_into_the_scripts_state_cannot_be_skipped(start):
    def step(state, x):
        loss, slope = jax.value_and_grad(lambda w: jnp.sqrt(x @ w))(state["w"])
        state["w"] -= 0.01 * slope
        return state, loss

    def train(watch):
        state, watched = {"w": jnp.ones(2)}, watch(step)
        for value in (1.0, 1.0, 1.0, 0.0):
            watched(state, jnp.full(2, value))

    job = start(train)
    assert job.first_fault()["step"] == 3
    with pytest.raises(CommandError, match="update has begun"):
        job("skip")


def test_a_step_under_another_transformation_passes_through_with_a_warning(start, caplog):
    def train(watch):
        watched = watch(jax.jit(lambda w: w * 0.5))
        return jax.jit(watched)(jnp.ones(2)), watched(jnp.ones(2))

    first, second = start(train).finish()
    assert np.array_equal(first, second) and "outermost" in caplog.text


def test_an_error_in_the_step_stops_there_and_then_reaches_the_script(start):
    job = start(lambda watch: watch(jax.jit(lambda w, x: w - w @ x))(X, X))
    finding = job.first_fault()
    assert (finding["kind"], finding["subject"]) == ("exception", "TypeError")
    assert np.array_equal(job.console.tensor("x"), X)
    with pytest.raises(TypeError, match="contracting dimensions"):
        job.finish()


def test_half_precision_is_checked(start):
    def train(watch):
        step = watch(jax.jit(lambda w: w * 200))
        weights = jnp.ones(2, jnp.float16)
        for _ in range(4):
            weights = step(weights)

    finding = start(train).first_fault()
    assert (finding["step"], finding["op"]) == (2, "update/mul")


@pytest.mark.parametrize("method", ["prepare", "check", "upcoming"])
def test_a_fault_of_ours_leaves_training_as_it_was(start, monkeypatch, caplog, method):
    job = start(training())
    monkeypatch.setattr(f"stepgate.adapters.jax.frame.JaxFrame.{method}", lambda *_: 1 / 0)
    job("stepi 9999")
    assert_same(job.finish(survives=False), undebugged(training()))
    assert "switched off" in caplog.text
