"""The Keras 3 adapter: a callback for `model.fit`, on the JAX, TensorFlow and PyTorch backends.

The `callback` puts each training step through a `frame`. A `backend` runs the step and reads the
variables, and `replay` goes through the model again layer by layer.
"""

from stepgate.adapters.keras.callback import DebugCallback
from stepgate.adapters.keras.hooks import install

__all__ = ["DebugCallback", "install"]
