"""What an adapter and the agent say to each other. `Agent` documents the calls."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, Protocol

from stepgate_common.errors import NoValueError
from stepgate_common.frame import Array, Frame, Location, Node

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
    unexplained: bool = False
    """True if there is nothing to trace it in. `note` then says why, and `remedy` what to do."""
    via: str = ""
    """What brought it here, if it is `infected` and that was not the all-reduce."""
    dropped: bool = False
    """True if the job has kept the value from its weights by itself. That is only a warning."""
    since: int | None = None
    """The step in which it began, if that was before this one."""


class Samples(NamedTuple):
    """A few elements of some weights, by name, and of each of a step's inputs."""

    weights: dict[str, Array]
    batch: Sequence[Array]


class GroupCounts(NamedTuple):
    """One process group, as one rank sees it."""

    name: str
    ranks: Sequence[int]
    issued: int
    completed: int
    pending: str
    """The name of the first collective that is not complete, if that is known."""
    sequence: int
    """Counts all that this rank has begun in the group, sends and receives too."""
    waits_at: int
    """That collective's place in this count; 0 if all are complete."""
    timeout: float
    """The job's own, in seconds; 0 if it has none."""


class ProcessGroups(Protocol):
    """A framework's process groups. These are called on the link's thread, and never wait."""

    def counts(self) -> Sequence[GroupCounts]: ...

    def sequences(self) -> dict[str, int]:
        """Return each group's `sequence`, which costs less than `counts`."""

    def timeouts(self) -> Sequence[float]:
        """Return the job's own timeouts, in seconds."""

    def extend_timeouts(self, extended: bool) -> None:
        """Make collectives that begin from now on wait for as long as it takes, or not."""

    def may_wait_unextended(self, *, moved: bool) -> bool:
        """Whether the rank may be in a wait that `counts` hides, and no extension has reached.

        `moved` says whether a `sequence` has grown since the extension.
        """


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

    Those that sample are called while the job runs, on a time budget, and must not replay.
    """

    def results(self) -> Sequence[tuple[str, Array]]:
        """Return the tensors that a finished run gave back, for `run -f has_inf_or_nan`."""
        return ()

    def weight_names(self) -> Sequence[str]:
        """Return the tensor names of the trainable weights, in an order that ranks agree on."""
        return ()

    def sample_weight(self, name: str, limit: int) -> Array:
        """Return at most `limit` elements of a weight, from the same places on every rank."""
        raise NoValueError("not sampled")

    def sample_batch(self, limit: int) -> Sequence[Array]:
        """Return at most `limit` elements of each of the step's inputs; none if unknown."""
        return ()

    def request_samples(
        self, names: Sequence[str], limit: int, *, of_batch: bool
    ) -> Callable[[], Samples | None]:
        """Take samples now. The result gives them, or None until they have reached the host."""
        samples = Samples({}, self.sample_batch(limit) if of_batch else ())
        for name in names:
            with suppress(NoValueError):
                samples.weights[name] = self.sample_weight(name, limit)
        return lambda: samples

    def join_replay(self, step: int, micro_batch: int | None) -> None:
        """Replay a step, if that can be done from here, for the sake of another rank's replay."""

    def with_compiled_ops(self) -> Sequence[Node]:
        """If `op` was not told of some ops, since they are compiled, return all of the step's."""
        return ()

    def replica_group(self) -> str:
        """Name the ranks that should hold this rank's weights, and other data; "" for none."""
        return ""
