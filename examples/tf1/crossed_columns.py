"""A wide linear classifier learns a rule that only a crossed column can express.

    python crossed_columns.py [HOST:PORT]

In the console, `epoch` runs one pass over the data, and `ri` says how many steps that is.
"""

import sys
import tempfile

import numpy as np

from stepgate import tf, tf_debug


def main(debugger=None):
    rng = np.random.default_rng(0)
    people = {
        "job": rng.choice(["baker", "pilot", "nurse", "miner"], 200),
        "age": rng.integers(18, 62, 200),
    }
    # Neither the job nor the age says anything by itself.
    labels = (np.isin(people["job"], ["baker", "pilot"]) != (people["age"] < 40)).astype(int)

    job = tf.contrib.layers.sparse_column_with_hash_bucket("job", hash_bucket_size=1000)
    age = tf.contrib.layers.bucketized_column(tf.contrib.layers.real_valued_column("age"), [40])
    job_by_age = tf.contrib.layers.crossed_column([job, age], hash_bucket_size=100_000)
    optimizer = tf.train.FtrlOptimizer(
        learning_rate=0.5, l1_regularization_strength=0.01, l2_regularization_strength=0.01
    )

    def passes(count):
        return tf.estimator.inputs.numpy_input_fn(people, labels, 20, count, shuffle=True)

    with tempfile.TemporaryDirectory() as model_dir:
        model = tf.contrib.learn.LinearClassifier(
            [job, age, job_by_age], model_dir, optimizer=optimizer
        )
        hooks = [tf_debug.TensorBoardDebugHook(debugger)] if debugger else []
        model.fit(input_fn=passes(10), monitors=hooks)
        results = model.evaluate(input_fn=passes(1))
        print(f"accuracy: {results['accuracy']:.2f} after {results['global_step']} steps")


if __name__ == "__main__":
    main(*sys.argv[1:])
