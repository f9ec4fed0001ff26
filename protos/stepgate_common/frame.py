"""A frame: one run's ops and tensors, as an adapter shows them to the debugger.

Nothing here is protobuf. A live worker's frame is only ever called on its held training thread.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import numpy as np

from stepgate_common.errors import UnsupportedError
from stepgate_common.tensors.arrays import Array
from stepgate_common.tensors.stats import summarise
from stepgate_protos.v1.tensor_pb2 import TensorStats

__all__ = ["Array", "Attribute", "Frame", "Location", "Node", "Output", "Role", "RunInfo"]


class Word(str, Enum):
    """An enum whose members print as their values, as `StrEnum`'s do from Python 3.11."""

    __str__ = str.__str__


class Role(Word):
    """The part that an op plays in a step."""

    INPUT = "input"  # Brings data in: a feed, an iterator, a batch.
    CONSTANT = "constant"  # Fixed by the program, so an Inf in it is deliberate.
    VARIABLE = "variable"
    FORWARD = "forward"
    BACKWARD = "backward"
    COLLECTIVE = "collective"
    UPDATE = "update"


class Attribute(Word):
    """The keys of a node's attributes that the debugger itself reads."""

    PART_OF = "part of"  # The op whose kernel this is.
    CALL = "model call"  # Which call of its model it is of, from 0, where several overlap.
    PHASE = "phase"  # Of a collective, whose role does not tell.
    SENDER = "sender"  # The rank that a value was received from.
    COMPILED = "compiled"  # It runs inside compiled code, so only a replay shows it.
    PLACEMENT = "placement"  # How its tensors are spread over ranks, if they are.
    UNSEEN = "unseen"  # It has no value here, though it may have run.
    REWRITTEN = "rewritten"  # Of a variable: the script changes it between updates.
    UNLISTED = "listed"  # `lt` lists it only if nothing else is what was asked for.
    UNINITIALISED = "uninitialised"  # Of a variable: the call that gave it memory and no values.


class Location(NamedTuple):
    """One line of the user's code."""

    file: str
    line: int
    function: str = ""


class Output(NamedTuple):
    """One tensor that an op makes. None stands for an unknown length, or an unknown rank."""

    name: str
    dtype: str
    shape: tuple[int | None, ...] | None


@dataclass(slots=True)
class Node:
    """One op."""

    name: str
    type: str
    role: Role = Role.FORWARD
    inputs: Sequence[str] = ()
    """The names of the tensors that it reads."""
    outputs: Sequence[Output] = ()
    control_inputs: Sequence[str] = ()
    stack: tuple[Location, ...] = ()
    """The user's frames that made it, innermost first. A backward op has its forward op's."""
    attributes: Mapping[str, str] = field(default_factory=dict)
    why_not: str = ""
    """Why it has no value in this run, and what would run it. Empty if it has one."""
    run_count: int = 0
    """In how many runs so far it has run; 0 if never or unknown."""
    fills: bool = False
    """True if it writes an Inf that the program spelled out, as `masked_fill(m, -inf)` does."""
    repeats: str = ""
    """In a later call of a model, the name that this op had in the first. Globs match it too."""

    def in_run(self, why_not: str, run_count: int) -> "Node":
        """Return a copy that says how it fared. `dataclasses.replace` is too slow for 5,000."""
        return Node(
            self.name,
            self.type,
            self.role,
            self.inputs,
            self.outputs,
            self.control_inputs,
            self.stack,
            self.attributes,
            why_not,
            run_count,
            self.fills,
        )

    @property
    def has_value(self) -> bool:
        """Whether it ran, or is a variable, which holds a value in any run."""
        return not self.why_not or self.role is Role.VARIABLE


@dataclass(slots=True)
class RunInfo:
    """What a run was asked to do. An adapter may reuse one for every run of the same kind."""

    fetches: Sequence[str] = ()
    feeds: Sequence[str] = ()
    training: bool = False
    loss: str = ""
    """The name of the tensor that training minimises, if known."""
    steps_per_epoch: float = 0.0
    """0 if unknown."""
    partial: bool = False
    """True if the step may yet run ops that `nodes` does not list, as in an eager framework."""
    micro_batch: int | None = None
    """Which of the step's micro-batches is shown, from 0; None if unknown."""
    micro_batches: int = 0


class Frame(ABC):
    """One run, open to inspection. No call may change what training computes, except `write`."""

    info: RunInfo
    replayed: bool = False
    """Whether the values shown came from a replay, and not from the run itself."""
    reproduced: bool = True
    """False if that replay is known to differ from the run."""

    @abstractmethod
    def nodes(self) -> Sequence[Node]:
        """Return the ops, those that ran in the order in which they ran, replaying if need be."""

    @abstractmethod
    def read(self, tensor: str) -> Array:
        """Return the value of one of the nodes' outputs. A variable gives its present value.

        Of a sharded tensor it is this rank's part. Raises NoValueError if it has none.
        """

    def summary(self, tensor: str) -> TensorStats:
        """Summarise one of the nodes' outputs, where it lives. This is the usual way to look.

        Raises NoValueError if it was not seen.
        """
        return summarise(tensor, self.read(tensor))

    def take(self, tensor: str, indices: Sequence[Array]) -> Array:
        """Return the grid of what `read` would give that has these indices along each axis."""
        return np.asarray(np.asarray(self.read(tensor))[np.ix_(*indices)])

    def is_kept(self, tensor: str) -> bool:
        """Whether `read` can do without another replay."""
        return True

    def write(self, tensor: str, value: Array, *, dry_run: bool = False) -> None:
        """Replace a value with one of its own dtype and shape, or only check that it can be.

        Raises a StepgateError if the change could have no effect on what follows.
        """
        raise UnsupportedError("This worker's values cannot be changed.")

    def profile(self) -> Mapping[str, float]:
        """Return the seconds that each op takes, by name."""
        raise UnsupportedError("This worker's ops cannot be timed.")

    def save(self) -> bytes:
        """Return a file from which `stepgate replay` reproduces this run."""
        raise UnsupportedError("This worker's run cannot be saved. Use `pt NAME -w FILE`.")

    def notes(self) -> Sequence[str]:
        """Say what this frame cannot show, a sentence each."""
        return ()
