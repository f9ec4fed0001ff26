"""Read a trace. A step's ranks and micro-batches are merged into one list of tensors."""

from __future__ import annotations

import math
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from stepgate_common.errors import StepgateError
from stepgate_common.frame import Array
from stepgate_common.history.rows import ids_of
from stepgate_common.traces.files import VERSION, files_in
from stepgate_common.traces.sketch import ROWS, epsilon_of
from stepgate_common.wording import name_ranks
from stepgate_protos.v1 import trace_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Location

MAX_FILE_BYTES = 2**31 - 1
WEIGHT, BUFFER, STATE = pb.TENSOR_ROLE_WEIGHT, pb.TENSOR_ROLE_BUFFER, pb.TENSOR_ROLE_STATE
INPUT, FORWARD, OUTPUT = pb.TENSOR_ROLE_INPUT, pb.TENSOR_ROLE_FORWARD, pb.TENSOR_ROLE_OUTPUT
LOSS, BACKWARD = pb.TENSOR_ROLE_LOSS, pb.TENSOR_ROLE_BACKWARD
GRADIENT, UPDATED = pb.TENSOR_ROLE_GRADIENT, pb.TENSOR_ROLE_UPDATED
VARIABLES = (WEIGHT, BUFFER, STATE)
BY_NAME = (*VARIABLES, GRADIENT, UPDATED)


class TraceError(StepgateError):
    """A trace cannot be read, or two cannot be compared."""


class Piece(NamedTuple):
    """A tensor on one rank in one micro-batch. A sharded one has been put together."""

    rank: int
    micro_batch: int
    shape: tuple[int, ...]
    projections: Array
    squares: float
    nan: int = 0
    checksum: int = 0


@dataclass(slots=True, eq=False)
class Item:
    """One tensor of the script, with a piece for each rank and micro-batch that made it."""

    facts: pb.TracedTensor
    """As it was first met."""
    group: int
    """Numbers the micro-batches that differ in kind, as a GAN's two passes do."""
    at: Location | None
    inputs: list[Item] = field(default_factory=list)
    forward: Item | None = None
    pieces: list[Piece] = field(default_factory=list)
    """Empty unless all of them were seen."""
    order: int = 0

    @property
    def role(self) -> pb.TensorRole:
        return self.facts.role

    @property
    def name(self) -> str:
        return self.facts.name

    @property
    def size(self) -> int:
        """How many elements a piece has."""
        return max((math.prod(piece.shape) for piece in self.pieces), default=0)

    @property
    def axes(self) -> int:
        return len(self.pieces[0].shape) if self.pieces else 0

    @property
    def is_exact(self) -> bool:
        """Whether it is seen to hold whole numbers or truth values."""
        return bool(self.pieces) and not epsilon_of(self.facts.sketch.dtype)

    @property
    def rms(self) -> float:
        count = sum(math.prod(piece.shape) for piece in self.pieces)
        return math.sqrt(sum(piece.squares for piece in self.pieces) / count) if count else 0.0


@dataclass
class MergedStep:
    number: int
    is_first: bool
    ranks: int
    micro_batches: int
    items: list[Item]
    random_state: tuple[str, ...]
    rows: list[Any] | None
    """The dataset rows, by rank and micro-batch; None if unknown."""
    notes: list[str]

    def named(self, *roles: int) -> dict[str, Item]:
        return {item.name: item for item in self.items if item.role in roles}


class TracedRun:
    """A trace's folder."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.name = os.fspath(folder)
        advice = f"Make one with: stepgate trace --dir {self.name} -- python train.py"
        try:
            self._files = files_in(Path(os.path.expanduser(self.name)))
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise TraceError(f"Cannot read the folder {self.name}: {reason}. {advice}") from None
        if not self._files:
            raise TraceError(f"{self.name} holds no trace. {advice}")
        first = self._read(next(iter(next(iter(self._files.values())).values())))
        self.framework, self.program, self.ranks = first.framework, first.program, first.world_size
        self.steps = [step for step, ranks in self._files.items() if len(ranks) >= self.ranks]
        """Those that every rank finished."""
        if not self.steps:
            present = next(iter(self._files.values()))
            raise TraceError(
                f"{self.name} has the files of {name_ranks(present)} only, of {self.ranks}. If the "
                "job ran on several machines, copy all their files into one folder."
            )

    def _read(self, path: Path) -> pb.TracedStep:
        try:
            if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
                raise TraceError(f"{path} is no trace file, or is over 2 GiB. Trace the run again.")
            step = pb.TracedStep.FromString(path.read_bytes())
        except OSError as error:
            raise TraceError(f"Cannot read {path}: {error.strerror}.") from None
        except DecodeError:
            step = pb.TracedStep()
        if step.version > VERSION:
            raise TraceError(f"{path} is from a later release of Stepgate. Upgrade to read it.")
        if not step.version:
            raise TraceError(f"{path} is damaged or cut short. Trace the run again.")
        return step

    def load(self, number: int) -> MergedStep:
        merger = _Merger()
        try:
            for path in self._files[number].values():
                if (step := self._read(path)).world_size != len(self._files[number]):
                    raise TraceError(
                        f"{self.name} mixes the files of several jobs. Trace the run again, into "
                        "an empty folder."
                    )
                merger.add(step)
            return merger.finish(number)
        except (IndexError, ValueError):
            raise TraceError(
                f"Step {number} of {self.name} is damaged. Trace the run again."
            ) from None


class _Merger:
    def __init__(self) -> None:
        self._items: dict[Hashable, Item] = {}
        self._sketches: dict[Item, list[tuple[int, int, pb.Sketch | None]]] = defaultdict(list)
        self._steps: list[pb.TracedStep] = []

    def add(self, step: pb.TracedStep) -> None:
        groups, seen = _groups_of(step.tensors), Counter[Hashable]()
        own: list[Item] = []
        for tensor in step.tensors:
            role, micro_batch = tensor.role, tensor.micro_batch
            forward = own[tensor.forward] if tensor.HasField("forward") else None
            group = groups.get(micro_batch, 0)
            key: Hashable = (role, tensor.name)
            if role == LOSS:
                key = role, group
            elif role not in BY_NAME:
                place = tensor.name if role == INPUT else (tensor.module, tensor.call)
                key = role, group, place, forward, tensor.op, tensor.output
                seen[micro_batch, key] += 1
                key = key, seen[micro_batch, key]
            inputs = [own[number] for number in tensor.inputs]
            if (item := self._items.get(key)) is None:
                at = step.lines[tensor.line] if tensor.HasField("line") else None
                item = self._items[key] = Item(tensor, group, at, inputs, forward)
            elif role in (LOSS, GRADIENT):
                item.inputs += inputs
            own.append(item)
            sketch = tensor.sketch if tensor.HasField("sketch") else None
            self._sketches[item].append((step.rank, micro_batch, sketch))
        self._steps.append(step)

    def finish(self, number: int) -> MergedStep:
        items = list(self._items.values())
        # A pipeline's stages are on other ranks, and all run forward before any runs backward.
        staged = any(item.facts.received for item in items)
        stages = {**dict.fromkeys(VARIABLES, 0), BACKWARD: 1 + staged, GRADIENT: 3, UPDATED: 4}
        items.sort(key=lambda item: stages.get(item.facts.role, 1))
        for order, item in enumerate(items):
            item.order, item.pieces = order, _pieces_of(self._sketches[item])
            if item.role in (LOSS, GRADIENT):
                item.inputs = list(dict.fromkeys(item.inputs))
        steps = self._steps
        rows = [row for step in steps for batch in step.rows for row in ids_of(batch)]
        whole = all(step.rows and not any(each.omitted for each in step.rows) for step in steps)
        return MergedStep(
            number,
            steps[0].is_first,
            len(steps),
            1 + max((tensor.micro_batch for tensor in steps[0].tensors), default=0),
            items,
            tuple(step.random_state for step in steps),
            rows if whole else None,
            list(dict.fromkeys(note for step in steps for note in step.notes)),
        )


def _groups_of(tensors: Sequence[pb.TracedTensor]) -> dict[int, int]:
    """Micro-batches are of one kind if they call the same parts of the model, as often."""
    calls: dict[int, set[tuple[str, int]]] = defaultdict(set)
    for tensor in tensors:
        if tensor.role == OUTPUT and "." not in tensor.module:
            calls[tensor.micro_batch].add((tensor.module, tensor.call))
    kinds: dict[frozenset[tuple[str, int]], int] = {}
    return {n: kinds.setdefault(frozenset(each), len(kinds)) for n, each in calls.items()}


def _pieces_of(sketches: Sequence[tuple[int, int, pb.Sketch | None]]) -> list[Piece]:
    pieces: list[Piece] = []
    shards: dict[tuple[int, int], list[tuple[pb.Sketch, Piece]]] = defaultdict(list)
    for rank, micro_batch, sketch in sketches:
        if sketch is None:
            return []
        shape = tuple(sketch.shape)
        projections = np.frombuffer(sketch.projections, "<f8").reshape(
            [ROWS[len(shape)]] * len(shape)
        )
        piece = Piece(
            rank, micro_batch, shape, projections, sketch.squares, sketch.nan, sketch.checksum
        )
        if sketch.piece:
            shards[sketch.first_rank, micro_batch].append((sketch, piece))
        else:
            pieces.append(piece)
    return pieces + [_put_together(rank, each) for (rank, _), each in shards.items()]


def _put_together(rank: int, shards: Sequence[tuple[pb.Sketch, Piece]]) -> Piece:
    copies = Counter(sketch.piece for sketch, _ in shards)
    whole: Any = sum(piece.projections / copies[sketch.piece] for sketch, piece in shards)
    squares = sum(piece.squares / copies[sketch.piece] for sketch, piece in shards)
    if any(sketch.is_term for sketch, _ in shards):
        squares = estimated_squares(whole)
    pieces = [piece for _, piece in shards]
    nan, checksum = sum(piece.nan for piece in pieces), sum(piece.checksum for piece in pieces)
    first = pieces[0]
    return Piece(rank, first.micro_batch, first.shape, np.asarray(whole), squares, nan, checksum)


def estimated_squares(projections: Array) -> float:
    """The square of a random projection is, on average, the sum of the elements' squares."""
    random = np.asarray(projections)[(slice(1, None),) * np.ndim(projections)]
    return float(np.mean(np.square(random)))
