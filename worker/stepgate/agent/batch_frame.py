"""A step's batch alone, as a frame. It is kept for a spike, which is never replayed."""

from collections.abc import Mapping, Sequence

from stepgate_common.frame import Array, Frame, Node, Output, Role, RunInfo

MAX_BYTES = 2**22


class BatchFrame(Frame):
    def __init__(self, inputs: Mapping[str, Array]) -> None:
        self.info = RunInfo(feeds=list(inputs), training=True)
        self._inputs = inputs

    def nodes(self) -> Sequence[Node]:
        return [
            Node(name, "Input", Role.INPUT, outputs=[Output(name, value.dtype.name, value.shape)])
            for name, value in self._inputs.items()
        ]

    def read(self, tensor: str) -> Array:
        return self._inputs[tensor]

    def notes(self) -> Sequence[str]:
        return ["Only the batch was kept at this step. `batch` and `layers` show the rest."]
