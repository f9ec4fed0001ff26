"""The contract's model in JAX."""

import common
import jax
import jax.numpy as jnp

import stepgate


def model(w, x, y):
    features = jnp.log(x)  # line: log
    return jnp.mean((features @ w - y) ** 2)


@stepgate.watch
@jax.jit
def update(w, x, y):
    loss, gradient = jax.value_and_grad(model)(w, x, y)
    return w - common.RATE * gradient, loss


def train(address, batches):
    if address:
        stepgate.connect(address)
    w = jnp.asarray(common.START)
    for step, (x, y) in enumerate(batches):
        stepgate.set_epoch(step // common.STEPS_PER_EPOCH)
        common.tell(step)
        w, _ = update(w, x, y)
        if step + 1 == common.HEALTHY_STEPS:
            common.report(w)


common.main(train)
