"""A JAX classifier whose hand-written cross-entropy goes NaN once the model is sure of itself.

    stepgate run -- python jax_mlp.py

Try `run -f has_inf_or_nan`, `why`, `pt params/w2` and `skip`. With --stable it trains to the end.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import stepgate


def loss_fn(params, x, y, stable):
    hidden = jax.nn.relu(x @ params["w1"] + params["b1"])
    logits = hidden @ params["w2"] + params["b2"]
    log_p = jax.nn.log_softmax(logits) if stable else jnp.log(jax.nn.softmax(logits))
    return -jnp.mean(jnp.sum(y * log_p, axis=1))


@stepgate.watch
@jax.jit(static_argnames="stable")
def train_step(params, x, y, stable):
    loss, grads = jax.value_and_grad(loss_fn)(params, x, y, stable)
    return jax.tree.map(lambda weight, grad: weight - 0.05 * grad, params, grads), loss


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stable", action="store_true", help="compute the loss from the logits")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    centres = 4 * rng.normal(size=(10, 64))
    params = {
        "w1": jnp.asarray(0.02 * rng.normal(size=(64, 128))),
        "b1": jnp.zeros(128),
        "w2": jnp.asarray(0.02 * rng.normal(size=(128, 10))),
        "b2": jnp.zeros(10),
    }
    for step in range(args.steps):
        labels = rng.integers(10, size=64)
        # The inputs drift in scale, as a sensor's might.
        x = (centres[labels] + rng.normal(size=(64, 64))) * (1 + step / 4)
        params, loss = train_step(params, x, np.eye(10)[labels], stable=args.stable)
    print(f"Loss after {args.steps} steps: {loss:.4g}")


if __name__ == "__main__":
    main()
