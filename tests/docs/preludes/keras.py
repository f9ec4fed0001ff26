import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np

x, y = np.ones((4, 2), "float32"), np.ones((4, 1), "float32")
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
