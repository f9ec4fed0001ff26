"""Record what TensorFlow makes of cases.txt: `python -m tests.graph.ops.record`."""

import json

import tensorflow.compat.v1 as tf

from tests.graph.ops.cases import ANSWERS, LINES, observe


def main():
    tf.disable_v2_behavior()
    # Its graph optimiser may rewrite `x * 0` to 0, and so hide what an op does with a NaN.
    config = tf.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    rows = [f'"version": 1,\n"tensorflow": "{tf.__version__}"']
    for line in LINES:
        answer = observe(tf, line, "known", config)
        answer.pop("message", None)
        if "values" in answer:
            answer["batch_shapes"] = observe(tf, line, "batch", config).get("shapes")
        rows.append(f"{json.dumps(line.lstrip('~'))}: {json.dumps(answer, separators=(',', ':'))}")
    ANSWERS.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main()
