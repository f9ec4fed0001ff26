"""What every contract program trains: a linear model on log(x), first alone and then debugged.

A program defines `train(address, batches)`, which calls `report` after HEALTHY_STEPS steps.
"""

import sys

import numpy as np

STEPS_PER_EPOCH = 4
HEALTHY_STEPS = 36
NAN_STEP = 50
ERROR_STEP = 56
RATE = 0.05
START = np.array([[0.5], [-0.25], [1.0]], np.float32)


def batch(step):
    rng = np.random.default_rng(step)
    x = rng.uniform(0.5, 2, (4, 5 if step == ERROR_STEP else 3)).astype(np.float32)
    if step == NAN_STEP:
        x[1, 2] = 0
    return x, rng.normal(size=(4, 1)).astype(np.float32)


def tell(step):
    """Name a step's rows, and log a number."""
    import stepgate

    stepgate.set_rows(np.arange(4) + 10 * step)  # line: tell
    stepgate.log(seven=7)


def report(weights):
    print("weights", np.asarray(weights).tobytes().hex(), flush=True)


def main(train):
    train(None, [batch(step) for step in range(HEALTHY_STEPS)])
    train(sys.argv[1], [batch(step) for step in range(ERROR_STEP + 1)])
