"""The contract's model in Flax NNX, with its state donated."""

import common
import jax.numpy as jnp
from flax import nnx

import stepgate


class Linear(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.asarray(common.START))


def loss_of(model, x, y):
    features = jnp.log(x)  # line: log
    return jnp.mean((features @ model.w - y) ** 2)


@stepgate.watch
@nnx.jit(donate_argnums=0)
def update(model, x, y):
    loss, gradients = nnx.value_and_grad(loss_of)(model, x, y)
    model.w[...] -= common.RATE * gradients.w[...]
    return loss


def train(address, batches):
    if address:
        stepgate.connect(address)
    model = Linear()
    for step, (x, y) in enumerate(batches):
        stepgate.set_epoch(step // common.STEPS_PER_EPOCH)
        common.tell(step)
        update(model, x, y)
        if step + 1 == common.HEALTHY_STEPS:
            common.report(model.w[...])


common.main(train)
