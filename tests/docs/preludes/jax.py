import jax
import optax

optimizer = optax.sgd(0.1)


def loss_fn(params, batch):
    return ((batch @ params) ** 2).mean()


def afterwards():
    params = jax.numpy.ones(2)
    *_, loss = train_step(params, optimizer.init(params), jax.numpy.eye(2))  # noqa: F821
    assert loss == 1
