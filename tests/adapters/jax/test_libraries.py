"""Steps as Flax and Equinox write them. A NaN that is skipped must leave no mark."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

from tests.adapters.jax.test_findings import BAD_STEP, batch
from tests.support.fixtures import line_of
from tests.support.processes import ROOT

pytestmark = pytest.mark.frameworks
LOG = line_of(ROOT / "tests/adapters/jax/test_libraries.py", "log")


def features(x):
    return jnp.log(x)  # line: log


class Net(nnx.Module):
    def __init__(self, rngs):
        self.first, self.norm = nnx.Linear(3, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
        self.last = nnx.Linear(3, 3, rngs=rngs)

    def __call__(self, x):
        return self.last(self.norm(self.first(features(x))))


def with_nnx(watch, batches, *, cached=False, **options):
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
        optimizer.update(model, gradients)
        return loss

    model = Net(nnx.Rngs(0))
    state, step = (
        (model, nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)),
        nnx.jit(step, **options),
    )
    step = watch((nnx.cached_partial if cached else functools.partial)(step, *state))
    for x in batches:
        step(x)
    return nnx.state(model)


def with_linen(watch, batches):
    @functools.partial(jax.jit, donate_argnums=1, static_argnums=0)
    def step(power, state, x):
        def loss_of(params):
            return (state.apply_fn(params, features(x)) ** power).mean()

        loss, gradients = jax.value_and_grad(loss_of)(state.params)
        return state.apply_gradients(grads=gradients), {"loss": loss}

    net, step = linen.Dense(2), watch(functools.partial(step, 2))
    params = net.init(jax.random.key(0), batch(0))
    state = TrainState.create(apply_fn=net.apply, params=params, tx=optax.adam(0.01))
    for x in batches:
        state, _ = step(state, x)
    return state.params


def with_equinox(watch, batches, **options):
    optimizer, model = optax.adam(0.01), eqx.nn.MLP(3, 3, 3, 1, key=jax.random.key(0))

    def step(x, model, moments):
        loss, gradients = eqx.filter_value_and_grad(
            lambda m: (jax.vmap(m)(features(x)) ** 2).mean()
        )(model)
        updates, moments = optimizer.update(gradients, moments)
        return eqx.apply_updates(model, updates), moments, loss

    step, moments = (
        watch(eqx.filter_jit(step, **options)),
        optimizer.init(eqx.filter(model, eqx.is_array)),
    )
    for x in batches:
        model, moments, _ = step(x, model, moments)
    return eqx.filter(model, eqx.is_array)


@pytest.mark.parametrize(
    ("train", "options", "weight"),
    [
        (with_nnx, {}, "model/first/kernel"),
        (with_nnx, {"donate_argnums": (0, 1)}, "model/first/kernel"),
        (with_nnx, {"cached": True}, "model/last/kernel"),
        (with_nnx, {"graph": False}, "model/last/kernel"),
        (with_linen, {}, "state/params/params/kernel"),
        (with_equinox, {}, "model/layers/1/weight"),
        (with_equinox, {"donate": "all-except-first"}, "model/layers/0/weight"),
    ],
)
def test_a_nan_is_named_and_skipped(start, train, options, weight):
    batches = [batch(step, -1.0) for step in range(5)]
    job = start(lambda watch: train(watch, batches, **options))

    finding = job.first_fault()

    assert (finding["step"], finding["op"], finding["line"]) == (BAD_STEP, "features/log", LOG)
    assert weight in [row["name"] for row in job("layers")["layers"]]
    assert np.isnan(job.console.tensor("loss")) and np.isfinite(job.console.tensor(weight)).all()
    job("skip")
    alone = train(lambda step: step, batches[:BAD_STEP] + batches[BAD_STEP + 1 :], **options)
    jax.tree.map(np.testing.assert_array_equal, job.finish(), alone)


def test_a_function_in_which_no_step_is_found_says_so_at_once(lab, start, caplog):
    def train(watch):
        gradient = watch(jax.jit(jax.grad(jnp.sum)))
        gradient(jnp.ones(2))
        return caplog.text

    assert "sum changed no weight" in start(train).finish()
