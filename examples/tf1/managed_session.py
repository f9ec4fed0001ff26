"""A loop that looks like training, but only ever fetches the learning rate.

    python managed_session.py [HOST:PORT]

In the console, `run` and then `ri` show that these runs train nothing.
"""

import sys
import tempfile

from stepgate import tf, tf_debug


def main(debugger=None):
    step = tf.train.get_or_create_global_step()
    learning_rate = tf.train.exponential_decay(0.1, step, 10, 0.5, name="learning_rate")
    weight = tf.Variable(3.0, name="weight")
    loss = tf.square(weight, name="loss")
    tf.train.GradientDescentOptimizer(learning_rate).minimize(loss, step)  # Built, but never run.

    with tempfile.TemporaryDirectory() as logdir:
        supervisor = tf.train.Supervisor(logdir=logdir)
        with supervisor.managed_session() as sess:
            if debugger:
                sess = tf_debug.TensorBoardDebugWrapperSession(sess, debugger)
            for _ in range(5):
                print(f"learning rate: {sess.run(learning_rate):.3f}")
            print("global step:", tf.train.global_step(sess, step))


if __name__ == "__main__":
    main(*sys.argv[1:])
