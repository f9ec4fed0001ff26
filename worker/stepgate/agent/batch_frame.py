"""A step's batch alone, as a frame. It is kept for a spike, which is never replayed."""

from collections.abc import Mapping, Sequence

from stepgate_common.frame import Array, Frame, Node, Output, Role, RunInfo

MAX_BYTES = 2**22


class BatchFrame(Frame):
    def __init__(self, inputs: Mapping[str, Array], first: int | None) -> None:
        """Of several micro-batches, `first` is the one whose inputs have the plain names."""
        self.info = RunInfo(feeds=list(inputs), training=True)
        self._inputs, self._first = inputs, first

    def nodes(self) -> Sequence[Node]:
        return [
            Node(name, "Input", Role.INPUT, outputs=[Output(name, value.dtype.name, value.shape)])
            for name, value in self._inputs.items()
        ]

    def read(self, tensor: str) -> Array:
        return self._inputs[tensor]

    def notes(self) -> Sequence[str]:
        notes = ["Only the batch was kept at this step. `batch` and `layers` show the rest."]
        if self._first is not None:
            notes.append(f"These are micro-batch {self._first}'s. With _1, _2... come the others'.")
        return notes
