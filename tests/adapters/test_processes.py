"""JAX and TensorFlow jobs of several real processes, and scripts that watch nothing."""

import json
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from tests.support.fixtures import line_of

pytestmark = pytest.mark.frameworks
MESH, WORKERS = (Path(__file__).parent / f"programs/{n}.py" for n in ("jax_mesh", "tf_workers"))


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in probes]


def jax_job(lab, size, bad_rank, address=""):
    (port,) = free_ports(1)
    env = {"STEPGATE_ADDRESS": address}
    return [lab.python(MESH, rank, size, port, bad_rank, env=env) for rank in range(size)]


def tf_job(lab, how, bad_rank, address=""):
    cluster = {"worker": [f"127.0.0.1:{port}" for port in free_ports(2)]}
    configs = [
        json.dumps({"cluster": cluster, "task": {"type": "worker", "index": n}}) for n in (0, 1)
    ]
    env = {"STEPGATE_ADDRESS": address}
    return [lab.python(WORKERS, how, bad_rank, env={**env, "TF_CONFIG": each}) for each in configs]


def weights(job):
    return [each.finish().rpartition("weights")[2] for each in job]


@pytest.mark.parametrize("size", [1, 2])
def test_jax_processes_are_held_together_and_keep_their_bits(lab, size):
    server = lab.server()
    job, console = jax_job(lab, size, -1, server.address), lab.console(server)
    assert console("wait")["stop"]["workers"] == {"held": size}
    np.testing.assert_array_equal(console.tensor("w"), np.arange(8).reshape(4, 2))

    console("step 3")

    assert [row["step"] for row in console("workers")["workers"]] == [3] * size
    assert console.tensor("loss_of/log").shape == (8, 4)
    console("detach")
    assert weights(job) == weights(jax_job(lab, size, -1))
    assert not console("findings")["findings"]


@pytest.mark.parametrize(("size", "bad_rank"), [(1, 0), (2, 0), (2, 1)])
def test_a_jax_nan_is_named_with_its_process(lab, size, bad_rank):
    server = lab.server()
    job, console = jax_job(lab, size, bad_rank, server.address), lab.console(server)
    console("wait")

    (found,) = console("continue")["findings"]

    assert (found["rank"], found["step"], found["op"]) == (bad_rank, 30, "loss_of/log")
    assert found["line"] == line_of(MESH, "log") and "made 1 NaN" in found["message"]
    assert ["took it to" in each for each in found["consequences"]] == [True] * (size - 1)
    console("skip")
    console("step 3")
    assert np.isfinite(console.tensor("w")).all()
    console("detach")
    weights(job)


def test_a_tensorflow_nan_is_named_with_its_worker(lab):
    server = lab.server()
    job, console = tf_job(lab, "batch", 1, server.address), lab.console(server)
    assert console("wait")["stop"]["workers"] == {"held": 2}
    assert console("step 2")["stop"]["step"] == 2

    (found,) = console("continue")["findings"]

    assert (found["rank"], found["step"], found["op"]) == (1, 6, "Sqrt")
    assert found["line"] == line_of(WORKERS, "root")
    assert found["consequences"] == ["the all-reduce took it to rank 0"]
    console("skip")
    console("step 2")
    assert np.isfinite(console.tensor("dense/kernel")).all()
    console("detach")
    assert len(set(weights(job))) == 1


def test_a_step_that_reads_an_iterator_blames_no_worker_and_says_what_to_change(lab):
    server = lab.server()
    _, console = tf_job(lab, "iterator", 1, server.address), lab.console(server)
    console("wait")

    (found,) = console("continue")["findings"]

    assert (found["rank"], found["step"], found["op"]) == (None, 6, None)
    assert "pass the batch" in found["fix"]


def test_tensorflow_workers_keep_their_bits(lab):
    server = lab.server("--no-hold")

    assert weights(tf_job(lab, "iterator", -1, server.address)) == weights(
        tf_job(lab, "iterator", -1)
    )
    assert not lab.console(server)("findings")["findings"]


UNWATCHED = {
    "jax": "import jax\n@jax.jit\ndef advance(w):\n    return w - jax.grad(lambda w: w * w)(w)\n",
    "nnx": "from flax import nnx\n@nnx.jit\ndef advance(w):\n    return w - nnx.grad(abs)(w)\n",
    "tensorflow": "import tensorflow as tf\n@tf.function\ndef advance(x):\n"
    "    with tf.GradientTape() as tape:\n        y = tf.constant(x)\n    tape.gradient(y, y)\n",
}


@pytest.mark.parametrize("framework", UNWATCHED)
def test_a_script_with_no_watch_is_told_what_to_wrap(lab, tmp_path, framework):
    (script := tmp_path / "train.py").write_text(UNWATCHED[framework] + "advance(1.0)\n")

    check = lab.start("stepgate", "check", "--", sys.executable, script)

    assert check.wait() == 2
    assert f"advance, at {script}:2: write `advance = stepgate.watch(advance)`" in check.stderr
