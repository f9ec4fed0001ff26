"""One call of a watched TensorFlow step. It updates in place, and is checked afterwards."""

import math
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from stepgate.adapters.compiled.frame import (
    APPLIED,
    LOSS,
    MAX_COPIED_BYTES,
    NEW,
    RELEASED,
    UNDOABLE,
    CompiledFrame,
    Obstacle,
    StepStage,
)
from stepgate.adapters.compiled.replay_values import ReplayValues
from stepgate.adapters.tensorflow.program import TfProgram
from stepgate.adapters.tensorflow.replay import OpReplay, output_of
from stepgate.adapters.tensorflow.variables import StepState, TfVariable, real_parts
from stepgate.agent.interface import UNKNOWN, Sentinels
from stepgate_common.errors import NoValueError
from stepgate_common.frame import Array, Node, Role, RunInfo
from stepgate_common.inspection.trace import is_bad
from stepgate_common.tensors.stats import summarise
from stepgate_protos.v1.tensor_pb2 import TensorStats

_COUNTER = re.compile(r"(.*/)?(iterations?|global_step)")
_OWN_SHARE = (
    "The replay has no other worker, so an all-reduce is shown as if all had this one's share."
)
_DREW = "The replay draws other random numbers than the step did."


class TfFrame(CompiledFrame):
    """Shows the variables from before the step, until the step is over."""

    outlives_step = True
    result: Any = None
    state: StepState
    _before: dict[TfVariable, Any] | None = None
    _loss: Any = None
    _released = False

    def __init__(self, state: StepState, copies: bool | None, *, has_peers: bool) -> None:
        self.state, self._copies, self.has_peers = state, copies, has_peers
        self.info = RunInfo([LOSS], (), state.trains, LOSS)
        self._made_by: dict[str, str] = {}
        self._notes: list[str] = []

    @property
    @abstractmethod
    def arguments(self) -> dict[str, Any]:
        """The step's input tensors, by name."""

    @abstractmethod
    def replace_argument(self, name: str, value: Any) -> None: ...

    @abstractmethod
    def program(self) -> TfProgram:
        """Return what to replay. Its one result, if it has any, is the loss."""

    def foresee(self) -> None:
        self.info.feeds = list(self.arguments)

    def restored_steps(self) -> int:
        counters = [each for name, each in self.state.named.items() if _COUNTER.fullmatch(name)]
        return min(
            (int(e.read()) for e in counters if e.dtype.is_integer and not e.shape), default=0
        )

    def release(self) -> None:
        self._before = self._replay = None
        self._released = True

    @property
    def reversible(self) -> bool:
        return self._before is not None

    def wants_copy(self, keep: bool) -> bool:
        return keep or (
            self.written_size() <= MAX_COPIED_BYTES if self._copies is None else self._copies
        )

    def prepare(self, keep: bool) -> None:
        if self.stage is StepStage.RAN:  # It is to run again, after a `set`.
            self._restore(self._before or ())
        elif self.wants_copy(keep):
            self._before = self.old_values()

    def written_size(self) -> int:
        return self.state.size

    def old_values(self) -> dict[TfVariable, Any]:
        return self.state.copies()

    def _restore(self, variables: Iterable[TfVariable]) -> None:
        for variable in variables:
            if self._before and variable in self._before:
                variable.write(self._before[variable])

    def drop_update(self) -> None:
        """Seeds still move on, or the next step would draw the same numbers."""
        self._restore(each for each in self.state.written if not each.is_random)

    def check(self) -> Sentinels | None:
        state = self.state
        self.info.training, self.info.loss = state.trains, "" if self._loss is None else LOSS
        if not state.trains:
            return None
        loss, suspects = state.check(self._loss)
        if math.isfinite(loss) and not suspects:
            return Sentinels(UNKNOWN if self._loss is None else loss, applied=not self.reversible)
        spoiled = [NEW + state.names[each] for each in suspects if self._is_spoiled(each)]
        bad = spoiled if math.isfinite(loss) else [LOSS]
        return Sentinels(
            UNKNOWN if self._loss is None else loss,
            bad,
            note=(UNDOABLE if self.reversible else APPLIED) * bool(bad),
            applied=not self.reversible,
            dropped=bool(bad) and not spoiled and not self._weights_moved(),
            only_loss=not spoiled,
        )

    def _is_spoiled(self, variable: TfVariable) -> bool:
        """A sum may only have overflowed, and a mask may have had its Inf from the start."""
        new, old = real_parts(variable.read()), (self._before or {}).get(variable)
        if tf.reduce_any(tf.math.is_nan(new)):
            return True
        infinite = tf.math.is_inf(new)
        return bool(tf.reduce_any(infinite if old is None else infinite & (new != real_parts(old))))

    def _weights_moved(self) -> bool:
        pairs = ((old, each) for each, old in (self._before or {}).items() if each.trainable)
        return any(tf.reduce_any(old != each.read()) for old, each in pairs)

    def explained(self, sentinels: Sentinels) -> Sentinels:
        """What this worker's own share does not make again came from another."""
        sentinels = super().explained(sentinels)
        if _OWN_SHARE in self._notes and not any(is_bad(self.summary(n)) for n in sentinels.bad):
            return sentinels._replace(infected=True)
        return sentinels

    def sources(self) -> Sequence[Node]:
        self.info.feeds = list(self.arguments)
        inputs = [(name, Role.INPUT, value) for name, value in self.arguments.items()]
        state = [(name, Role.VARIABLE, each) for name, each in self.state.named.items()]
        return [
            Node(name, role.value, role, outputs=[output_of(name, value)])
            for name, role, value in (*inputs, *state)
        ]

    def outcomes(self) -> Sequence[Node]:
        news = [(NEW + self.state.names[each], Role.UPDATE, each) for each in self.state.checked]
        loss = [(LOSS, Role.FORWARD, np.float32(0))] * self._has_loss
        stacks = {node.name: node.stack for node in (self._replay[0] if self._replay else ())}
        nodes = []
        for name, role, value in (*loss, *news):
            inputs = [self._made_by[name]] if self._made_by.get(name) else []
            stack = stacks.get(self._made_by.get(name, ""), ())
            nodes.append(Node(name, "result", role, inputs, [output_of(name, value)], (), stack))
        return nodes

    @property
    def _has_loss(self) -> bool:
        return self._loss is not None

    def obstacle(self) -> Obstacle | None:
        if self._released:
            return RELEASED
        if self.reversible or self.stage is StepStage.READY:
            return None
        return Obstacle(
            f"The step's variables ({self.state.size / 2**20:,.0f} MiB) were not copied before it, "
            "so it cannot be replayed or skipped.",
            "Keep a copy of them: stepgate.watch(step, copy_state=True).",
        )

    def replay(self, replay_values: ReplayValues) -> Sequence[Node]:
        state = self.state
        news = {NEW + state.names[each]: each for each in state.checked}
        replay = OpReplay(
            replay_values, self.arguments, state.names, self._before or {}, [LOSS, *news]
        )
        made = dict(zip([LOSS], replay.run(self.program()), strict=False))
        made |= {name: replay.final(each) for name, each in news.items()}
        for name, (source, value) in made.items():
            self._made_by[name] = source
            replay_values.add(name, value, value.shape.num_elements() * value.dtype.size)
        self._notes = [_OWN_SHARE] * replay.stood_in + [_DREW] * replay.drew
        return replay.nodes

    def lookup(self, name: str) -> Any:
        ran = self.stage in (StepStage.RAN, StepStage.OVER)
        if (variable := self.state.named.get(name)) is not None:
            old = (self._before or {}).get(variable) if self.stage is StepStage.RAN else None
            return variable.read() if old is None else old
        if ran and name.startswith(NEW) and name.removeprefix(NEW) in self.state.named:
            return self.state.named[name.removeprefix(NEW)].read()
        return self._loss if ran and name == LOSS else self.arguments.get(name)

    def store(self, name: str, value: Array) -> None:
        if (variable := self.state.named.get(name)) is None:
            self.replace_argument(name, value)
        elif self.stage is StepStage.RAN and self._before and variable in self._before:
            self._before[variable] = tf.constant(value, variable.dtype)
        else:
            variable.write(tf.constant(value, variable.dtype))

    def to_array(self, value: Any) -> Array:
        if getattr(value, "dtype", None) in (tf.resource, tf.variant):
            raise NoValueError("an internal handle")
        return np.asarray(value)

    def summarise(self, name: str, value: Any) -> TensorStats:
        return summarise(name, self.to_array(value))

    def weight_names(self) -> Sequence[str]:
        return [self.state.names[each] for each in self.state.checked if each.trainable]

    def sample_weight(self, name: str, limit: int) -> Array:
        flat = tf.reshape(self.lookup(name), [-1])
        return self.to_array(flat[:: -(-flat.shape[0] // limit) or 1])

    def state_names(self) -> Sequence[str]:
        return [self.state.names[each] for each in self.state.written if not each.is_random]

    def results(self) -> Sequence[tuple[str, Array]]:
        return [] if self._loss is None else [(LOSS, self.to_array(self._loss))]

    def notes(self) -> Sequence[str]:
        return [*super().notes(), *self._notes]


def choose_loss(named: Sequence[tuple[str, Any]], trained: Callable[[Any], int]) -> int | None:
    """Among a step's results, take a float scalar by its key, or else the first that is trained.

    `trained` says how surely a gradient flowed through a result, with 0 for not at all.
    """
    scalars = [
        place
        for place, (_, each) in enumerate(named)
        if isinstance(each, tf.Tensor) and each.dtype.is_floating and each.shape.rank == 0
    ]
    by_name = [place for place in scalars if LOSS in named[place][0].lower()]
    by_name.sort(key=lambda place: named[place][0].lower().split("/")[-1] != LOSS)
    if by_name:
        return by_name[0]
    grades = [trained(named[place][1]) for place in scalars]
    return scalars[grades.index(max(grades))] if any(grades) else None
