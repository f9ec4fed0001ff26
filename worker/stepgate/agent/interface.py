"""What an adapter and the agent say to each other. `Agent` documents the calls."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, Protocol

import numpy as np

from stepgate.agent.script_values import as_rows, told
from stepgate_common.errors import NoValueError, UnsupportedError
from stepgate_common.frame import Array, Frame, Location, Node, RunInfo
from stepgate_common.history.rows import RowIds
from stepgate_protos.v1.history_pb2 import LayerSample, OptimizerSettings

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
    spared: bool = False
    """True if this rank gave it to a reduction that took it only to other ranks' shards."""
    since: int | None = None
    """The step in which it began, if that was before this one."""
    only_loss: bool = False
    """True if this rank's gradients are finite, so that other ranks cannot know of it."""
    batches: Sequence["MicroBatch"] | None = None
    """The rows that it is about, if those are not the frame's."""

    @property
    def known_loss(self) -> float | None:
        return None if self.loss is UNKNOWN else self.loss


class MicroBatch(NamedTuple):
    """The input of one backward pass."""

    rows: RowIds | None
    loss: float | None = None
    shares: Sequence[float] = ()
    """Each row's part of the loss, if known."""
    in_order: bool = True
    """False if the batch's tensors may not have the rows in that order."""
    at_fault: bool = False
    """True if each of these rows was seen to be a cause of an error."""


class LayerProbe(Protocol):
    """Measures the weights in one step."""

    def before_update(self, *, applied: bool) -> None:
        """Called before each optimizer's update; or just after it, if it is `applied`."""

    def after_update(self) -> None: ...

    def result(self, *, wait: bool) -> LayerSample | None:
        """Return what is known so far; None if that is on a device, and it may not `wait`."""


class KeptState(Protocol):
    """A copy, on the host, of all that updates change."""

    nbytes: int

    def restore(self, frame: "LiveFrame") -> None:
        """Put it back, at a gate."""


class NamedState:
    """A state that a frame can read and write by name."""

    def __init__(self, values: dict[str, Array]) -> None:
        self._values, self.nbytes = values, sum(value.nbytes for value in values.values())

    def restore(self, frame: "LiveFrame") -> None:
        for name, value in self._values.items():
            frame.write(name, value.copy())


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
        """Return the tensors that a finished run gave back, for `run -f has_inf_or_nan`.

        One that no replay has reached has "" for a name.
        """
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

    def data_group(self) -> str:
        """Name the ranks that should have other data, though each holds its own shards."""
        return ""

    # The history. None of these replays, or waits for a device after the step's sync.

    def figures(self) -> dict[str, float]:
        """Return a new dict of what is known before the update, such as "grad_norm"."""
        return {}

    def device_memory(self) -> Mapping[str, float]:
        """Return "device_memory" and "peak_device_memory", in MiB, if there is a device."""
        return {}

    def batches(self) -> Sequence[MicroBatch]:
        """Return the micro-batches of the step so far."""
        rows = as_rows(told.rows()) if callable(told.rows) else told.rows
        return () if rows is None else [MicroBatch(rows)]

    def batches_in_use(self) -> Sequence[MicroBatch]:
        """Return those of the step so far, or that of an evaluation which is under way."""
        return self.batches()

    def failed_rows(self, error: BaseException) -> Sequence[MicroBatch]:
        """Return the rows that an error came from: as few as the evidence allows, or none."""
        return self.batches()

    def inputs(self, max_bytes: int) -> Mapping[str, Array]:
        """Return those of the step's inputs that fit, `info.micro_batch`'s first."""
        return {}

    def bad_along(self, tensor: str, axis: int) -> Sequence[int] | None:
        """Return where along an axis a tensor has a NaN, or else an Inf; None if unknown."""
        value = np.asarray(self.read(tensor))
        bad = np.isnan(value) if np.isnan(value).any() else np.isinf(value)
        return list(
            map(
                int, np.flatnonzero(np.moveaxis(bad, axis, 0).reshape(value.shape[axis], -1).any(1))
            )
        )

    def gradient_norms(self) -> Mapping[str, float]:
        """Return those that are known, by weight."""
        return {}

    def probe_layers(self) -> LayerProbe | None:
        """Return None to have the weights measured through `summary` and `sample_weight`."""
        return None

    def optimizers(self) -> OptimizerSettings:
        return OptimizerSettings()

    def schedule_line(self) -> Location | None:
        """Return where the learning rate's schedule was made, if known."""
        return None

    def state_names(self) -> Sequence[str]:
        """Name all that `keep_state` copies, if `read` and `write` serve for that."""
        raise UnsupportedError("this framework's state cannot be kept.")

    def keep_state(self, max_bytes: int) -> KeptState | None:
        """Copy the weights and the optimizer's state, at a gate. None if they do not fit."""
        values = {}
        for name in self.state_names():
            with suppress(NoValueError):
                if (max_bytes := max_bytes - (value := self.read(name)).nbytes) < 0:
                    return None
                values[name] = value.copy()
        return NamedState(values)

    def update_skipped(self) -> None:
        """`--skip-bad-steps` drops this update: undo what else the bad batch has spoiled."""


class NoRun(LiveFrame):
    """What a stop shows before the script's first run."""

    info = RunInfo()

    def nodes(self) -> Sequence[Node]:
        return ()

    def read(self, tensor: str) -> Array:
        raise NoValueError("nothing has run yet")

    def notes(self) -> Sequence[str]:
        return ["No op has run yet. `locals` shows the script's own values."]
