"""The models' sizes, first weights and batches, the same for every framework."""

import os
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

WIDTHS = {"small": (64, 128, 10), "medium": (784, 1024, 1024, 10)}
RATE = 0.01
BATCHES = 16
Floats = NDArray[np.float32]


def layers(size: str) -> list[tuple[Floats, Floats]]:
    rng = np.random.default_rng(0)
    return [
        (rng.normal(0, fan_in**-0.5, (fan_in, width)).astype("f4"), np.zeros(width, "f4"))
        for fan_in, width in pairwise(WIDTHS[size])
    ]


def batches(size: str) -> list[tuple[Floats, NDArray[np.int64]]]:
    """Digits in batches of 64, or noise in batches of 256. Each rank gets its own."""
    rng = np.random.default_rng(int(os.environ.get("RANK", 0)))
    if size == "small":
        from sklearn.datasets import load_digits

        pixels, digits = load_digits(return_X_y=True)
        rows = rng.integers(len(pixels), size=(BATCHES, 64))
        return [((pixels[each] / 16).astype("f4"), digits[each]) for each in rows]
    return [(rng.random((256, 784), "f4"), rng.integers(10, size=256)) for _ in range(BATCHES)]
