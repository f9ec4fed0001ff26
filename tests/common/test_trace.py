"""Which way back to a NaN's cause is shown."""

import pytest

from stepgate_common.frame import Node, Output, RunInfo
from stepgate_common.inspection.nodes import NodeIndex
from stepgate_common.inspection.trace import find_origin
from stepgate_protos.v1.tensor_pb2 import TensorStats

INPUTS = {"x": [], "div": ["x"], "relu": ["div"], "loss": ["relu"], "gradient": ["div"]}


@pytest.mark.parametrize(
    ("with_nan", "path"),
    [
        ({"div", "relu", "loss", "gradient"}, ["div", "relu", "loss"]),
        ({"div", "gradient"}, ["div", "gradient"]),
        ({"div", "loss", "gradient"}, ["div", "gradient"]),
    ],
)
def test_the_path_ends_at_the_loss_if_the_first_cause_reached_it(with_nan, path):
    nodes = [
        Node(name, "Op", inputs=inputs, outputs=[Output(name, "float32", ())])
        for name, inputs in INPUTS.items()
    ]
    origin = find_origin(
        NodeIndex(nodes, RunInfo(loss="loss")),
        lambda name: TensorStats(nan=int(name in with_nan)),
        ["loss", "gradient"],
    )
    assert origin.path == path


@pytest.mark.parametrize(
    ("dtype", "unavailable", "unknown"),
    [("float32", "it was not kept", ["x"]), ("float32", "", []), ("int64", "it was not kept", [])],
)
def test_an_op_is_blamed_only_if_each_input_that_could_be_bad_was_seen(dtype, unavailable, unknown):
    nodes = [
        Node("x", "Op", outputs=[Output("x", dtype, ())]),
        Node("loss", "Op", inputs=["x"], outputs=[Output("loss", "float32", ())]),
    ]
    stats = {"x": TensorStats(unavailable=unavailable), "loss": TensorStats(nan=1)}
    origin = find_origin(NodeIndex(nodes, RunInfo(loss="loss")), stats.get, ["loss"])
    assert (origin.node.name, list(origin.unknown)) == ("loss", unknown)
