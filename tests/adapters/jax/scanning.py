"""A job with a loop, a static argument and one bad batch. It prints whether its bits are kept."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import stepgate

BAD_STEP = 2


def loss_fn(w, x):
    def turn(total, row):
        return total + jnp.log(row * w).sum(), None  # line: log

    return lax.scan(turn, 0.0, x)[0]


def step(w, x, rate):
    loss, grad = jax.value_and_grad(loss_fn)(w, x)
    return w - rate * grad, loss


def train(step, bad_step):
    w = jnp.ones(3)
    for number in range(4 + (bad_step is not None)):
        w, _ = step(w, jnp.full((2, 3), 0.0 if number == bad_step else 1.5), 0.01)
    # Under a transformation there is nothing to check, and the call must pass through.
    x = jnp.ones((2, 3))
    staged = jax.jit(lambda: step(w, x, 0.01)[0])()
    mapped = jax.vmap(lambda w: step(w, x, 0.01)[0])(w[None])
    return [np.asarray(each).tobytes() for each in (w, staged, mapped)]


jitted = jax.jit(step, static_argnums=2)
print(train(stepgate.watch(jitted), BAD_STEP) == train(jitted, None))
