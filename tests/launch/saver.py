"""A job that writes checkpoints: after each step, in its signal handlers and in `finally`.

Its arguments are a folder, and `nan` for a bad batch at step 3. A handler says that it has begun,
and writes its checkpoint only once the folder has a file named `go`.
"""

import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np

from stepgate import tf

folder, nan = Path(sys.argv[1]), sys.argv[2:] == ["nan"]
x = tf.placeholder(tf.float32, [2], name="x")
w = tf.Variable(np.ones(2, np.float32), name="w")
train = tf.train.GradientDescentOptimizer(1e-6).minimize(tf.reduce_sum(tf.square(w * tf.log(x))))
sess, heard, pause = tf.Session(), [], threading.Event()


def save(why):
    with open(folder / "checkpoints", "a") as file:
        print(why, np.isfinite(sess.run(w)).all(), file=file)


def handle(number, frame):
    heard.append(number)
    os.write(1, f"heard {signal.Signals(number).name}\n".encode())


for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
    signal.signal(getattr(signal, name), handle)
sess.run(tf.global_variables_initializer())
try:
    step = 0
    while not heard:
        sess.run(train, {x: [-1.0 if nan and step == 3 else 2.0, 3.0]})
        step += 1
        if nan:
            save("step")
        elif step == 50:
            print("training", os.getpid(), flush=True)
        pause.wait(0.01)
    while not (nan or (folder / "go").exists()):
        pause.wait(0.01)
    save("handler")
finally:
    save("finally")
