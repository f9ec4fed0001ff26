"""One rank of the fault suite's job. It trains once for each trial, to spare the start-up.

Orders and replies are JSON lines on a connection to the port in its argument. A trial trains
under the debugger until told to finish, then for as many steps without it.
"""

import hashlib
import itertools
import json
import os
import pkgutil
import queue
import socket
import sys
import threading
from contextlib import ExitStack
from unittest import mock

import numpy as np

from stepgate import tf, tf_debug
from stepgate.agent import registry

STEP_SECONDS = 0.04
RANK = int(os.environ.get("STEPGATE_RANK", tf.mpi.rank()))
line = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
trials, finishing, patches = queue.Queue(), threading.Event(), ExitStack()


def say(**reply):
    line.sendall(f"{json.dumps(reply)}\n".encode())


def break_hook(name):
    told = threading.Lock()

    def broken(*arguments, **keywords):
        if told.acquire(blocking=False):
            say(raised=name)
        raise RuntimeError(f"planted in {name}")

    owner, _, attribute = name.rpartition(".")
    patches.enter_context(mock.patch.object(pkgutil.resolve_name(owner), attribute, broken))


def take_orders():
    for order in map(json.loads, line.makefile()):
        if "job" in order:
            finishing.clear()
            trials.put(order)
        elif "break" in order:
            break_hook(order["break"])
        else:
            finishing.set()
    os._exit(1)


def train(address=None, steps=None):
    """Return the number of steps, and a hash of the weights."""
    with tf.Graph().as_default():
        tf.set_random_seed(1)
        x, wish = tf.placeholder(tf.float32, [8, 6], name="x"), tf.placeholder(tf.float32, [])
        w = tf.Variable(tf.truncated_normal([6, 6], stddev=0.3), name="w")
        hidden = tf.nn.dropout(tf.tanh(tf.matmul(x, w), name="hidden"), 0.8)
        loss = tf.reduce_mean(tf.square(hidden - x), name="loss")
        optimizer = tf.train.MomentumOptimizer(0.05, 0.9)
        pairs = [(tf.mpi.all_reduce(g, True), v) for g, v in optimizer.compute_gradients(loss)]
        fetches = [optimizer.apply_gradients(pairs), tf.mpi.all_reduce(wish)]
        plain = tf.Session()
        plain.run(tf.global_variables_initializer())
        sess = tf_debug.TensorBoardDebugWrapperSession(plain, address) if address else plain
        rng = np.random.default_rng(RANK)
        for step in itertools.count(1):
            batch = rng.normal(size=(8, 6))
            done = finishing.wait(STEP_SECONDS) if address else step == steps
            if sess.run(fetches, {x: batch, wish: done})[1] == tf.mpi.size():
                return step, hashlib.sha256(plain.run(w).tobytes()).hexdigest()
            if RANK == 0 and step % 4 == 0:
                sess.run(hidden, {x: batch})


threading.Thread(target=take_orders, daemon=True).start()
say(rank=RANK, pid=os.getpid())
while trial := trials.get():
    os.environ["STEPGATE_JOB"] = trial["job"]
    steps, weights = train(trial["address"])
    registry._close()  # What the process's exit would do.
    patches.close()
    registry._agents.clear()
    say(steps=steps, weights=weights, undebugged=train(steps=steps)[1])
