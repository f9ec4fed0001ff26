"""Whether a graph's cost in time and memory grows in step with its size."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.figures import Figure, ratio
from stepgate import tf
from tests.support.processes import Lab, environment

SMALL, LARGE = 5_000, 50_000
ROUNDS = 5
# Cost that grew with the square of the size would give 10.
MOST = 2


def costs_per_op(layers: int) -> dict[str, float]:
    """Build and train one deep chain of layers."""
    process, marks = psutil.Process(), [time.process_time()]
    before = process.memory_info().rss
    net = x = tf.placeholder(tf.float32, [None, 4])
    for _ in range(layers):
        net = tf.layers.dense(net, 4, tf.tanh)
    train = tf.train.GradientDescentOptimizer(0.01).minimize(tf.reduce_mean(tf.square(net)))
    marks.append(time.process_time())
    with tf.Session() as sess:
        sess.run(tf.global_variables_initializer())
        for steps in (1, 5):
            for _ in range(steps):
                sess.run(train, {x: [[1, 2, 3, 4]]})
            marks.append(time.process_time())
        costs = {
            "time to build": marks[1] - marks[0],
            "time for the first runs": marks[2] - marks[1],
            "time for a step": marks[3] - marks[2],
            "memory": process.memory_info().rss - before,
        }
        ops = len(sess.graph.get_operations())
    return {"ops": ops} | {name: cost / ops for name, cost in costs.items()}


def _in_new_process(layers: int) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.large_graph", str(layers)]
    root = Path(__file__).parent.parent
    return json.loads(subprocess.check_output(command, cwd=root, env=environment(), timeout=600))


def measure(lab: Lab, rounds: int) -> Iterator[Figure]:
    ops_per_layer = _in_new_process(100)["ops"] / 100
    pairs = [
        [_in_new_process(round(ops / ops_per_layer)) for ops in (SMALL, LARGE)]
        for _ in range(min(rounds, ROUNDS))
    ]
    for cost in list(pairs[0][0])[1:]:
        small, large = ([pair[side][cost] for pair in pairs] for side in (0, 1))
        name = f"**a graph of {LARGE:,} ops**: {cost}, per op, over that at {SMALL:,}"
        yield ratio(name, large, small, most=MOST)


if __name__ == "__main__":
    print(json.dumps(costs_per_op(int(sys.argv[1]))))
