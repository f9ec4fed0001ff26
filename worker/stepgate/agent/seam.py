"""What an adapter and the agent say to each other. `Agent` documents the calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from stepgate_protos.errors import UnavailableError
from stepgate_protos.frame import Array, Frame, Location

UNKNOWN = float("nan")


class Verdict(Enum):
    """What to do with a step's update."""

    APPLY = "apply"
    SKIP = "skip"


class Sentinels(NamedTuple):
    """The outcome of the cheap check that comes before each update."""

    loss: float = UNKNOWN
    bad: Sequence[str] = ()
    """The frame's tensors (loss first, then gradients) confirmed to hold a NaN or an Inf."""
    infected: bool = False
    """True if they were finite on this rank until a collective mixed in the other ranks'."""
    note: str = ""
    """A sentence to add to the finding, such as that the weights have already changed."""
    applied: bool = False
    """True if the update is made and cannot be taken back, so that `skip` must be refused."""
    remedy: str = ""
    """If the step cannot be replayed, what would let it be. Only an input is then ever blamed."""


@dataclass(frozen=True)
class Observation:
    """A fault that an adapter saw for itself, such as `not_updated` or `stale_gradients`."""

    kind: str
    subject: str
    message: str
    fix: str
    phase: str = ""
    step: int | None = None
    """None for the present step."""
    location: Location | None = None


class LiveFrame(Frame):
    """A running worker's frame. The methods here supply the evidence that rules compare.

    They are called while the job runs, on a time budget, and must not replay anything.
    """

    def results(self) -> Sequence[tuple[str, Array]]:
        """Return the tensors that a finished run gave back, for `run -f has_inf_or_nan`."""
        return ()

    def weight_names(self) -> Sequence[str]:
        """Return the tensor names of the trainable weights, in an order that ranks agree on."""
        return ()

    def sample_weight(self, name: str, limit: int) -> Array:
        """Return at most `limit` elements of a weight, from the same places on every rank."""
        raise UnavailableError("not sampled")

    def sample_batch(self, limit: int) -> Sequence[Array]:
        """Return at most `limit` elements of each of the step's inputs; none if unknown."""
        return ()

    def replica_group(self) -> str:
        """Name the ranks that should hold this rank's weights, and other data; "" for none."""
        return ""
