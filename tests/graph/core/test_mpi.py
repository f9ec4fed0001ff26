"""Collectives, alone and under a real mpiexec."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from stepgate import tf

MPIEXEC = Path(sys.executable).with_name("mpiexec")
needs_mpi = pytest.mark.skipif(not MPIEXEC.exists(), reason="needs mpiexec")
JOB = """
import json, sys
import numpy as np
from stepgate import tf
rank = tf.mpi.rank()
mine = tf.constant([rank + 1.0])
table = tf.Variable(np.full((4, 1), rank, np.float32))
rows = tf.IndexedSlices(tf.ones([rank + 1, 1]), tf.range(rank + 1), tf.constant([4, 1]))
fetches = [
    tf.mpi.all_reduce(mine),
    tf.mpi.all_reduce(tf.cast(mine * 10, tf.float16), average=True),
    tf.mpi.broadcast(mine[0], root=1),
    tf.convert_to_tensor(tf.mpi.all_reduce(rows, average=True))[:, 0],
]
share = tf.mpi.broadcast_global_variables(1)
with tf.Session() as sess:
    sess.run(table.initializer)
    sess.run(share)
    order = -1 if rank else 1
    values = [*sess.run(fetches[::order])[::order], sess.run(table)[0]]
with open(f"{sys.argv[1]}/{rank}", "w") as file:
    json.dump([value.tolist() for value in values], file)
"""


def test_a_lone_process_is_a_job_of_one(sess):
    assert (tf.mpi.rank(), tf.mpi.size()) == (0, 1)
    assert tf.mpi.all_reduce(tf.constant(3.0), average=True).eval() == 3


@needs_mpi
def test_ranks_agree_whatever_the_order_of_their_fetches(tmp_path):
    command = [MPIEXEC, "-n", "2", sys.executable, "-c", JOB, tmp_path]
    subprocess.run(command, check=True, timeout=120)
    for rank in "01":
        assert json.loads((tmp_path / rank).read_text()) == [[3], [15], 2, [1, 0.5, 0, 0], [1]]


@needs_mpi
def test_a_rank_that_crashes_does_not_leave_its_peers_waiting():
    script = "from stepgate import tf; tf.Session().run(tf.mpi.all_reduce(1 / tf.mpi.rank()))"
    command = [MPIEXEC, "-n", "2", sys.executable, "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode != 0
    assert "ZeroDivisionError" in result.stderr


def test_a_launched_process_without_mpi4py_is_told_what_to_install():
    script = "import sys; sys.modules['mpi4py'] = None; from stepgate import tf; tf.mpi.rank()"
    environment = {**os.environ, "PMI_SIZE": "2", "PMI_RANK": "0"}
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert "pip install '.[mpi]'" in result.stderr
