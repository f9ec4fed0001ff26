"""The op library. One `defop` call declares an op's kernel, shapes and gradient.

Gradients are built from other ops, so these modules import one another whole and look names up
only when they are called. `common` and `windows` import none of the rest.
"""

from stepgate.graph.ops import operators as operators
