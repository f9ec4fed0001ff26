"""The TensorFlow 2 adapter, behind `stepgate.watch`.

A step's `program` is its `tf.function`'s graph, or the `tape` of an eager call. A `replay` runs
that one op at a time, on copies of the `variables`. The script's Python never runs twice.
"""
