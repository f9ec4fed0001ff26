"""Builds and runs the expressions in cases.txt, on this engine or on TensorFlow."""

import functools
import json
from pathlib import Path

import numpy as np

ANSWERS = Path(__file__).with_name("answers.json")
LINES = [
    line
    for line in Path(__file__).with_name("cases.txt").read_text("utf-8").splitlines()
    if line and not line.startswith("#")
]

_rng = np.random.RandomState(0)
INPUTS = {
    "s": np.array(0.7),
    "v": _rng.randn(4),
    "c": _rng.randn(3, 1),
    "m": _rng.randn(3, 4),
    "p": _rng.uniform(0.1, 0.9, (3, 4)),
    "w": _rng.randn(4, 2),
    "q": _rng.randn(3, 3) + 3 * np.eye(3),
    "t": _rng.randn(2, 3, 4),
    "im": _rng.randn(2, 5, 4, 2),
    "fi": _rng.randn(3, 2, 2, 3),
    "z": np.array([0.0, -1.0, 1.0, np.inf, -np.inf, np.nan, 200.0, -200.0]),
    "n": np.array(1, np.int32),
    "i": np.array([2, 0, 2], np.int32),
    "k": np.array([[7, -7, 2], [0, 2, -4]], np.int32),
    "b": np.array([[1, 0, 1, 1], [0, 0, 1, 0], [1, 1, 1, 1]], bool),
    "words": np.array([b"to be", b"", "é".encode()], object),
}
SHAPES = {
    "known": lambda shape: shape,
    "batch": lambda shape: (None, *shape[1:]) if shape else (),
    "rank": lambda shape: [None] * len(shape),
}


@functools.cache
def answers():
    """Return what record.py saw TensorFlow do, by line."""
    return json.loads(ANSWERS.read_text())


def weights(shape):
    """Fixed, uneven numbers, so that a weighted sum notices an element out of place."""
    return np.cos(np.arange(np.prod(shape, dtype=int)) * 1.7 + 0.3).reshape(shape)


class Case:
    """One line, built in the default graph on placeholders for the inputs that it names."""

    def __init__(self, tf, line, shapes="known", floats=np.float32):
        self.tf = tf
        self.feed = {}
        code = _compiled(line)
        scope = {"tf": tf, "np": np}
        scope["sparse"] = lambda values: tf.SparseTensor([[0, 0], [0, 2], [2, 1]], values, [4, 3])
        for name in sorted(_names(code) & INPUTS.keys()):
            value = INPUTS[name].astype(
                floats if INPUTS[name].dtype == float else INPUTS[name].dtype
            )
            scope[name] = tf.placeholder(
                tf.as_dtype(value.dtype), SHAPES[shapes](value.shape), name
            )
            self.feed[scope[name]] = value
        self.outputs = list(self._tensors(eval(code, scope)))
        self.floats = [x for x in self.feed if x.dtype.is_floating]

    def _tensors(self, value):
        if isinstance(value, self.tf.SparseTensor):
            value = [value.indices, value.values, value.dense_shape]
        if isinstance(value, list | tuple):
            for item in value:
                yield from self._tensors(item)
        else:
            yield value

    def gradients(self, sess, outputs):
        """Return a weighted sum of `outputs`, and its dense gradient for each float input."""
        tf, outputs = self.tf, [y for y in outputs if y.dtype.is_floating]
        values = sess.run(outputs, self.feed)
        pairs = enumerate(zip(outputs, values, strict=True), 1)
        terms = [tf.reduce_sum(y * weights(np.shape(value))) / n for n, (y, value) in pairs]
        total = sum((tf.cast(term, tf.float64) for term in terms), tf.zeros([], tf.float64))
        grads = tf.gradients(total, self.floats) if self.floats else []
        return total, [
            tf.zeros_like(x) if grad is None else tf.convert_to_tensor(grad)
            for x, grad in zip(self.floats, grads, strict=True)
        ]


@functools.cache
def _compiled(line):
    """Keep the code alive: TensorFlow crashes on an error in an op whose maker was freed."""
    return compile(line.lstrip("!~"), "<case>", "eval")


def _names(code):
    nested = [_names(item) for item in code.co_consts if hasattr(item, "co_names")]
    return set(code.co_names).union(*nested)


def _digest(value):
    """Describe an array briefly: type, shape, and its elements or two weighted sums of them."""
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    if array.dtype == object:
        items = [item.decode() for item in array.flat]
    elif array.dtype.kind != "f":
        items = array.ravel().astype(int).tolist()
    else:
        flat = array.ravel().astype(float)
        if flat.size > 8 and np.isfinite(flat).all():
            flat = [flat @ weights(flat.shape), np.abs(flat).sum()]
        items = [float(f"{item:.6g}") for item in flat]
    return [f"{array.dtype}{list(array.shape)}", items]


def observe(tf, line, shapes="known", config=None):
    """Return what a user sees of one line: names, static shapes, values, gradients, or an error."""
    with tf.Graph().as_default(), tf.Session(config=config) as sess:
        try:
            case = Case(tf, line, shapes)
        except (TypeError, ValueError) as error:
            return {"refused": type(error).__name__}
        try:
            values = sess.run(case.outputs, case.feed)
        except tf.errors.OpError as error:
            return {"failed": type(error).__name__, "message": error.message}
        grads = sess.run(case.gradients(sess, case.outputs)[1], case.feed)
        return {
            "names": [y.name for y in case.outputs],
            "types": [y.op.type for y in case.outputs],
            "shapes": [None if y.shape.ndims is None else y.shape.as_list() for y in case.outputs],
            "values": [_digest(value) for value in values],
            "gradients": [_digest(grad) for grad in grads],
        }
