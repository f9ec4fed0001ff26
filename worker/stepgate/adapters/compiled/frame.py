"""One call of a step that cannot be stopped part-way, open to inspection.

Training only ever uses what the step itself returns. The ops inside it are shown from a replay,
made from the state before the step, so looking at them changes no bit.
"""

import math
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from typing import Any, NamedTuple

from stepgate.adapters.compiled.replay_values import ReplayValues
from stepgate.agent.interface import LiveFrame, Observation, Sentinels
from stepgate_common.errors import NoValueError, StepgateError, UnsupportedError
from stepgate_common.frame import Array, Node, Role
from stepgate_common.inspection.trace import is_bad
from stepgate_common.tensors.stats import has_non_finite
from stepgate_common.traces.sketch import sketch_array
from stepgate_protos.v1.tensor_pb2 import TensorStats
from stepgate_protos.v1.trace_pb2 import Sketch

MAX_COPIED_BYTES = 2**28
"""By default, the state that a watched step overwrites is copied if it is no larger than this."""
LOSS = "loss"
NEW = "new/"
"""With a variable's name, the value that the step gives it."""
UNDOABLE = "The step was checked after its update; `skip` puts back the weights from before it."
APPLIED = "The step was checked after its update, so the weights have already changed."
_STYLE = re.compile(r"\x1b\[\d+m")
"""Keras sets its errors in bold."""
_NOT_YET = "it has not run yet in this step; `until` or `stepi` goes to it"


class StepStage(Enum):
    """How far a step has come."""

    READY = "ready"
    RAN = "ran"  # Its results are not yet handed back.
    OVER = "over"
    FAILED = "failed"


class Obstacle(NamedTuple):
    """Why a step cannot be replayed, and what to do about that: a sentence each."""

    reason: str
    remedy: str


RELEASED = Obstacle("The step has returned.", "Stop at a later step to see inside one.")
LOOK = "Look at the step's inputs and weights with `lt` and `pt`."


class NoReplay(StepgateError):
    """A replay has met something that it cannot do."""

    def __init__(self, obstacle: Obstacle) -> None:
        super().__init__(obstacle.reason)
        self.obstacle = obstacle


class CompiledFrame(LiveFrame):
    """A step's nodes are its `sources`, then the ops of a `replay`, then its `outcomes`."""

    stage = StepStage.READY
    has_peers = False
    """Whether the step waits for other processes, so that one alone must not run it again."""
    outlives_step = False
    """Whether the variables are still the script's own, once the step has returned."""
    end_of_input: tuple[type[Exception], ...] = ()
    """What a step that takes its own batch raises when there is none."""
    _reached = 0
    _replay: tuple[Sequence[Node], ReplayValues] | None = None
    _failure: Obstacle | None = None

    @property
    @abstractmethod
    def reversible(self) -> bool:
        """Whether the state from before the step is still there."""

    @abstractmethod
    def prepare(self, keep: bool) -> None:
        """Get ready to `execute`. With `keep`, make the step reversible whatever that costs."""

    @abstractmethod
    def execute(self) -> None:
        """Run the script's own step, from the state before it. Its errors are the script's."""

    @abstractmethod
    def check(self) -> Sentinels | None:
        """Look at what the step gave. None means that it trained nothing.

        A bad loss is `dropped` if every variable is finite, and no weight is seen to have changed.
        """

    @abstractmethod
    def drop_update(self) -> None:
        """Make the state before the step the state after it."""

    @abstractmethod
    def sources(self) -> Sequence[Node]:
        """Return the inputs and the variables."""

    @abstractmethod
    def outcomes(self) -> Sequence[Node]:
        """Return a node for each result of the step, which reads the op that makes it."""

    @abstractmethod
    def replay(self, replay_values: ReplayValues) -> Sequence[Node]:
        """Compute the step again with no side effect, and return the ops inside it."""

    @abstractmethod
    def obstacle(self) -> Obstacle | None:
        """Say what rules a replay out, if anything does."""

    @abstractmethod
    def lookup(self, name: str) -> Any:
        """Return the present value of a source or an outcome, or None."""

    @abstractmethod
    def store(self, name: str, value: Array) -> None:
        """Replace the present value of a source."""

    @abstractmethod
    def to_array(self, value: Any) -> Array:
        """Bring one of the framework's tensors to the host."""

    @abstractmethod
    def summarise(self, name: str, value: Any) -> TensorStats:
        """Summarise one of the framework's tensors on its device."""

    @abstractmethod
    def release(self) -> None:
        """Let go of the step's arguments, so that they live no longer than they would have."""

    @abstractmethod
    def restored_steps(self) -> int:
        """Return how many updates the state has had, if it says; else 0."""

    def foresee(self) -> None:
        """Work out what the run will do, before a function's first one."""

    def faults_of_loss(self) -> Sequence[Observation]:
        return ()

    def ops_without_replay(self) -> Sequence[Node] | None:
        """Return the ops that will run, if they are known with no replay."""
        return None

    def sketch(self, name: str) -> Sketch | None:
        """Sketch the present value of a source, for `stepgate trace`."""
        return None if (value := self.lookup(name)) is None else sketch_array(self.to_array(value))

    def dtypes(self) -> Iterable[str]:
        """Return the types that the step computes in, as far as they are known with no replay."""
        return {output.dtype for node in self.sources() for output in node.outputs}

    def optimizer_settings(self) -> Mapping[str, str]:
        return {}

    def _replayed_ops(self, wanted: str | None = None) -> tuple[Sequence[Node], ReplayValues]:
        if self._replay is None or wanted:
            replay_values = ReplayValues(self.summarise, wanted)
            self._replay = (), replay_values
            if self._failure is None and self.obstacle() is None:
                try:
                    self._replay, self.replayed = (self.replay(replay_values), replay_values), True
                except Exception as error:
                    self._replay = (), ReplayValues(self.summarise)
                    words = " ".join(_STYLE.sub("", str(error)).split())
                    reason = f"A replay of the step failed ({type(error).__name__}: {words:.200})."
                    self._failure = getattr(error, "obstacle", Obstacle(reason, LOOK))
        return self._replay

    def _replay_obstacle(self) -> Obstacle | None:
        self._replayed_ops()
        return None if self.replayed and not self._failure else self._failure or self.obstacle()

    def explained(self, sentinels: Sentinels) -> Sentinels:
        """Add to tripped sentinels why the step cannot be replayed, if it cannot."""
        if (obstacle := self._replay_obstacle()) is None:
            return sentinels
        note = f"{sentinels.note} {obstacle.reason}".strip()
        return sentinels._replace(note=note, remedy=obstacle.remedy)

    def afterwards(self) -> Iterable[Node]:
        """Once the step has run, go through the ops that `upcoming` could not."""
        return self.outcomes()

    def upcoming(self) -> Iterator[Node]:
        """Before the step runs, go through its sources and its ops."""
        yield from self.sources()
        while True:  # A `set` on the way may change what is still to come.
            ops = None if self._replay else self.ops_without_replay()
            ops = self._replayed_ops()[0] if ops is None else ops
            replay = self._replay
            for node in ops[self._reached :]:
                self._reached += 1
                if not node.why_not:
                    yield node
                    if replay is not None and self._replay is not replay:
                        break
            else:
                return

    def nodes(self) -> Sequence[Node]:
        sources, ops = self.sources(), self._replayed_ops()[0]
        outcomes = list(self.outcomes())
        if self._replay_obstacle():
            inputs = [node.name for node in sources if node.role is Role.INPUT]
            outcomes = [replace(node, inputs=inputs) for node in outcomes]
        if self.stage in (StepStage.READY, StepStage.FAILED):
            why_not = _NOT_YET if self.stage is StepStage.READY else "the step failed"
            ahead = [replace(node, why_not=why_not) for node in (*ops[self._reached :], *outcomes)]
            return [*sources, *ops[: self._reached], *ahead]
        return [*sources, *ops, *outcomes]

    def read(self, tensor: str) -> Array:
        if (value := self.lookup(tensor)) is None:
            return self.to_array(self._replayed_value(tensor))
        array = self.to_array(value)
        # A NaN that only the compiled step makes has no op to blame, and is "not reproduced".
        made = self._replay[1].made if self._replay else ()
        if tensor in made and has_non_finite(array):
            return self.to_array(self._replayed_value(tensor))
        return array

    def summary(self, tensor: str) -> TensorStats:
        if (value := self.lookup(tensor)) is not None:
            stats = self.summarise(tensor, value)
            if not (self._replay and tensor in self._replay[1].made and is_bad(stats)):
                return stats
        dropped = self._replayed_ops()[1].summaries.get(tensor)
        return dropped or self.summarise(tensor, self._replayed_value(tensor))

    def is_kept(self, tensor: str) -> bool:
        return self.lookup(tensor) is not None or tensor in self._replayed_ops()[1].values

    def _replayed_value(self, tensor: str) -> Any:
        replay_values = self._replayed_ops()[1]
        if tensor in replay_values.made and tensor not in replay_values.values:
            replay_values = self._replayed_ops(tensor)[1]
        if tensor not in replay_values.values:
            obstacle = self._replay_obstacle()
            raise NoValueError(obstacle.reason if obstacle else "this step did not make it")
        return replay_values.values[tensor]

    def write(self, tensor: str, value: Array, *, dry_run: bool = False) -> None:
        role = next((node.role for node in self.sources() if node.name == tensor), None)
        if role is None:
            raise UnsupportedError(
                f"{tensor} cannot be changed: it is made inside a step that runs as a whole. "
                "`set` a variable or an input, or `skip` the step."
            )
        if self.obstacle() is RELEASED and not self.outlives_step:
            raise StepgateError(
                "The script holds that value now. `step`, and `set` it at the gate."
            )
        if self.stage is StepStage.FAILED:
            raise StepgateError("This step has failed, so a change could have no effect.")
        pending = self.stage is StepStage.READY or (self.stage is StepStage.RAN and self.reversible)
        if role is Role.INPUT and not pending:
            raise StepgateError(
                f"The step that read {tensor} is over, so a change could have no effect. "
                f"Stop inside a step first: `until {tensor}`."
            )
        if pending and self.stage is StepStage.RAN and self.has_peers:
            raise StepgateError(
                "That would run the step again, which one process cannot do by itself. "
                "`skip` the step, or `set` the value at the next gate."
            )
        if dry_run:
            return
        self.store(tensor, value)
        if pending:
            self._replay = self._failure = None
            if self.stage is StepStage.RAN:
                self.prepare(keep=True)
                self.execute()

    def inputs(self, max_bytes: int) -> Mapping[str, Array]:
        found = {}
        for node in self.sources():
            shape = node.outputs[0].shape if node.outputs else None
            if node.role is Role.INPUT and shape and math.prod(n or 0 for n in shape) <= max_bytes:
                with suppress(NoValueError):
                    if (value := self.read(node.name)).nbytes <= max_bytes:
                        found[node.name], max_bytes = value, max_bytes - value.nbytes
        return found

    def notes(self) -> Sequence[str]:
        obstacle = self._replay_obstacle()
        return [" ".join(obstacle)] if obstacle else []
