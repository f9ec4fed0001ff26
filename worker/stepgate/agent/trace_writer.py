"""Write one step's trace, a micro-batch at a time, so that memory does not grow with them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from stepgate.agent.usercode import with_text
from stepgate_common.errors import StepgateError
from stepgate_common.files import atomic_write
from stepgate_common.frame import Location
from stepgate_common.traces.files import MAX_TENSORS, file_of
from stepgate_common.traces.sketch import epsilon_of
from stepgate_protos.v1 import trace_pb2 as pb

LateSketch = Callable[[], pb.Sketch | None]
"""Gives a sketch that may still be on a device."""


class TraceWriter:
    """Tensors refer to each other by the numbers that `add` returns."""

    def __init__(self, folder: Path, header: pb.TracedStep) -> None:
        self.header = header
        """What is said of the step as a whole. It is written last."""
        self._folder = folder
        self._pending: list[pb.TracedTensor] = []
        self._late: dict[int, LateSketch] = {}
        self._written = 0
        self._lines: dict[Location, int] = {}
        self._closing = ExitStack()
        self._file: BinaryIO | None = None

    @property
    def count(self) -> int:
        return self._written + len(self._pending)

    @property
    def is_full(self) -> bool:
        if full := self.count >= MAX_TENSORS:
            self.note(f"Only the first {MAX_TENSORS:,} tensors of a step were traced.")
        return full

    def note(self, sentence: str) -> None:
        if sentence not in self.header.notes:
            self.header.notes.append(sentence)

    def add(
        self,
        role: "pb.TensorRole",
        name: str,
        sketch: pb.Sketch | LateSketch | None = None,
        *,
        inputs: Iterable[int | None] = (),
        stack: Sequence[Location] = (),
        settings: Mapping[str, str] | None = None,
        **fields: Any,
    ) -> int:
        known = [each for each in inputs if each is not None]
        tensor = pb.TracedTensor(role=role, name=name, inputs=known, settings=settings, **fields)
        if stack:
            tensor.line = self._lines.setdefault(stack[0], len(self._lines))
        self._pending.append(tensor)
        self.fill(number := self.count - 1, sketch)
        return number

    def fill(self, number: int, sketch: pb.Sketch | LateSketch | None) -> None:
        """Give a tensor its sketch, if it has not been written or dropped."""
        if sketch is not None and self._written <= number < self.count:
            self._late[number] = sketch if callable(sketch) else lambda: sketch

    def drop_from(self, number: int) -> None:
        """Forget the tensors from this one on, none of which has been written."""
        del self._pending[max(0, number - self._written) :]
        self._late = {key: sketch for key, sketch in self._late.items() if key < number}

    def flush(self) -> None:
        for number, late in self._late.items():
            if (sketch := late()) is not None:
                tensor = self._pending[number - self._written]
                tensor.sketch.CopyFrom(sketch)
                tensor.epsilon = max(tensor.epsilon, epsilon_of(sketch.dtype))
        self._write(pb.TracedStep(tensors=self._pending))
        self._written, self._pending, self._late = self.count, [], {}

    def finish(self) -> None:
        """The file appears only now, whole."""
        self.flush()
        self.header.lines.extend(map(with_text, self._lines))
        self._write(self.header)
        self._closing.close()

    def abandon(self) -> None:
        """Remove the draft of a step that never ended."""
        self._closing.__exit__(StepgateError, StepgateError(), None)

    def _write(self, piece: pb.TracedStep) -> None:
        if self._file is None:
            path = file_of(self._folder, self.header.step, self.header.rank)
            if path.exists():
                raise StepgateError(f"another job has written {path}. Trace one job at a time.")
            self._file = self._closing.enter_context(atomic_write(path))
        self._file.write(piece.SerializeToString())
