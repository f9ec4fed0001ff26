"""What a trace records: values, the kernels that made them, and the ops that ran those kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from stepgate.adapters.torch.capture.summaries import Summary
from stepgate.adapters.torch.distributed.shards import Weight
from stepgate.adapters.torch.sites import Stack
from stepgate_common.frame import Attribute, Node, Role
from stepgate_protos.v1.tensor_pb2 import Shard

INHERITED = (Attribute.COMPILED, Attribute.CALL)
"""What an op's kernels and its backward op have of its attributes."""


@dataclass(slots=True, eq=False)
class Value:
    """Some elements of a storage, between one write to them and the next."""

    summary: Summary
    dtype: Any
    shape: tuple[int, ...]
    span: tuple[int, int]
    """The bytes of the storage between which it lies."""
    op: int = -1
    """The number of the op inside which it was made or first read."""
    name: str = ""
    shown_in: str = ""
    """For one with no name: the op's result that it is a part of."""
    parts: list["Value"] | None = None
    """For a view that no kernel made: what was written where it lies."""
    shard: Shard | None = None
    variable: Weight | None = None
    from_outside: bool = False
    is_empty: bool = False
    overwritten: bool = False
    doubt: str = ""
    """Why a NaN in it would be no evidence of where that was born."""
    bad_along: Sequence[list[int] | None] = ()
    """For one of the first bad results: where it is bad, along each of its first two axes."""


@dataclass(slots=True, eq=False)
class Kernel:
    kind: str
    reads: list[Value]
    made: list[Value]
    fills: bool = False
    settings: dict[str, str] | None = None
    is_collective: bool = False
    stack: Stack | None = None
    """Set if the script's own code ran it, inside an op that is not looked into."""
    constants: Sequence[tuple[str, str]] = ()
    """Under `stepgate trace`, its arguments such as `eps`, as text."""
    draws: bool = False


@dataclass(slots=True, eq=False)
class Op:
    """A call of a torch function, a backward op, or a kernel that ran outside either."""

    number: int
    role: Role
    arguments: Any = ()
    """What it was called with, until that has been read."""
    frame: Any = None
    given: list[Value] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    filled: list[Tensor] = field(default_factory=list)
    """What stands for its result if it returns none, such as what a collective fills."""
    results: list[tuple[Value, Value | None]] = field(default_factory=list)
    """Each named result, and what it was before it got the name."""
    links: list[str] = field(default_factory=list)
    """Other tensors that it reads, by name."""
    node: Node | None = None
    fills: bool = False
    prepares: bool = False
    """Whether it came before any weight was used, so that it is part of the loading."""
    is_opaque: bool = False
    forward: Node | None = None
    """What a backward op is the gradient of."""
    autocast: Any = None
    """The type that autocast chose for compiled code, if it was on."""


Result = tuple[Tensor, Tensor, Value, Value | None]
"""An op's result, the plain tensor in it, the value that names it, and the value that it had."""
