"""A Keras classifier that takes the log of its inputs, one of which is 0. It never names Stepgate.

    stepgate run -- python keras_mlp.py

Try `run -f has_inf_or_nan`, `pt x`, `skip` and `epoch`. With --clean it trains to the end. Set
KERAS_BACKEND to jax, tensorflow or torch.
"""

import argparse

import keras
import numpy as np


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clean", action="store_true", help="leave the 0 out of the data")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=640)
    counts = np.exp(rng.normal(size=(10, 64))[labels] + rng.normal(size=(640, 64)))
    if not args.clean:
        counts[400, 7] = 0

    model = keras.Sequential(
        [
            keras.Input([64]),
            keras.layers.Lambda(lambda x: keras.ops.log(x), name="log_counts"),
            keras.layers.Dense(128, activation="relu", name="hidden"),
            keras.layers.Dense(10, name="logits"),
        ]
    )
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    history = model.fit(counts, labels, batch_size=64, epochs=args.epochs, shuffle=False, verbose=0)
    print(f"Loss in the last epoch: {history.history['loss'][-1]:.4g}")


if __name__ == "__main__":
    main()
