"""A JAX job whose batch and weights are sharded. Its arguments: rank, size, port, a bad rank."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import stepgate

rank, size, port, bad_rank = map(int, sys.argv[1:])
jax.config.update("jax_num_cpu_devices", 4 // size)
if size > 1:
    jax.distributed.initialize(f"127.0.0.1:{port}", size, rank)
rows = NamedSharding(Mesh(np.array(jax.devices()), ["data"]), PartitionSpec("data"))


def loss_of(w, x):
    hidden = jax.lax.with_sharding_constraint(x * 2, rows)
    return ((jnp.log(hidden) @ w) ** 2).mean()  # line: log


def update(w, x):
    loss, gradient = jax.value_and_grad(loss_of)(w, x)
    return w - 0.1 * gradient, loss


step = stepgate.watch(jax.jit(update, donate_argnums=0, out_shardings=(rows, None)))
whole = np.arange(8.0, dtype="f").reshape(4, 2)
w = jax.make_array_from_callback(whole.shape, rows, lambda index: whole[index])
for number in range(40):
    own = np.random.default_rng([number, rank]).uniform(1, 2, (8 // size, 4)).astype("f")
    if (number, rank) == (30, bad_rank):
        own[1, 2] = -1
    w, _ = step(w, jax.make_array_from_process_local_data(rows, own))
print("weights", *(np.asarray(each.data).tobytes().hex() for each in w.addressable_shards))
