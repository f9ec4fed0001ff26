"""A JAX job that drops its own bad steps, or goes on from a checkpoint."""

import jax
import jax.numpy as jnp
import optax
import pytest

from stepgate.adapters.drops import LASTING

pytestmark = pytest.mark.frameworks


def training(optimizer, bad_steps=(), earlier=0, **options):
    def step(params, state, x):
        loss, grads = jax.value_and_grad(lambda p: jnp.sum(p["w"] ** 2 * jnp.log(x)))(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, loss

    def train(watch):
        params, jitted = {"w": jnp.ones(3)}, jax.jit(step, **options)
        state, watched = optimizer.init(params), watch(jitted)
        for number in range(earlier + 14):
            x = jnp.full(3, -1.0 if number in bad_steps else 2.0)
            params, state, _ = (watched if number >= earlier else jitted)(params, state, x)
        return params["w"].tolist()

    return train


@pytest.mark.parametrize("donated", [(), (0, 1)])
def test_a_step_that_the_optimizer_drops_is_a_warning(start, donated):
    train = training(optax.apply_if_finite(optax.adam(0.1), 99), (2, 3), donate_argnums=donated)
    job = start(train)
    assert job("step 12")["stop"]["step"] == 12
    result = job("findings")
    (warning,) = result["warnings"]
    assert result["findings"] == [] and (warning["kind"], warning["step"]) == ("non_finite", 2)
    assert job.finish() == train(lambda step: step)


def test_drops_that_last_are_a_finding(start):
    job = start(training(optax.apply_if_finite(optax.adam(0.1), 99), range(2, 14)))
    finding = job.first_fault()
    assert (finding["step"], finding["op"].split("/")[-1]) == (2, "log")
    assert job("wait")["stop"]["step"] == 1 + LASTING


def test_steps_count_on_from_the_optimizers_count(start):
    job = start(training(optax.adam(0.1), [8], earlier=5))
    assert job("wait")["stop"]["step"] == 5
    assert job.first_fault()["step"] == 8
