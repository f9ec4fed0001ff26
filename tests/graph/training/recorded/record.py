"""Record what real TensorFlow answers for a file of cases, beside that file.

    TF_USE_LEGACY_KERAS=1 python record.py training.py    # TensorFlow 2.21 and tf_keras
    TF_USE_LEGACY_KERAS=1 python record.py scripts.py     # The same, with the checkout on the path
    python record.py estimators.py                        # TensorFlow 1.15, on Python 3.7

A case is a function `case_*(tf)` that returns arrays and names, nested in lists and dicts.
"""

import json
import runpy
import sys
from pathlib import Path

import numpy as np


def cases(path):
    return {k[5:]: v for k, v in runpy.run_path(str(path)).items() if k.startswith("case_")}


def leaves(value, path=""):
    """Yield (path, [dtype, shape, flat values]) for everything in a case's result."""
    if isinstance(value, (dict, list, tuple)):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(part, f"{path}/{key}")
        return
    array = np.asarray(value)
    kind, flat = array.dtype.kind, array.ravel().tolist()
    if kind == "f":
        flat = [float(f"{number:.7g}") for number in flat]
    elif kind in "OS":
        flat = [item.decode() for item in flat]
    yield path, ["text" if kind in "OSU" else array.dtype.name, list(array.shape), flat]


def answers(tf, case):
    with tf.Graph().as_default():
        return dict(leaves(case(tf)))


if __name__ == "__main__":
    import tensorflow

    v1, source = tensorflow, Path(sys.argv[1])
    if not tensorflow.__version__.startswith("1."):
        v1 = tensorflow.compat.v1
        v1.disable_v2_behavior()
    rows = [f'"{name}": {json.dumps(answers(v1, case))}' for name, case in cases(source).items()]
    source.with_suffix(".json").write_text("{\n" + ",\n".join(rows) + "\n}\n")
