"""The op library. One `defop` call declares an op's kernel, shapes and gradient.

The gradient of a pad is a slice, and that of a slice is a pad. So `joining` and `slicing` import
each other whole, and look names up only when they are called. No other modules form a circle.
"""

from stepgate.graph.ops import operators as operators
