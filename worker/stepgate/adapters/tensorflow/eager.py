"""A step that runs eagerly. Its variables and its ops are known only once it has run."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from stepgate.adapters.compiled.frame import LOOK, LOSS, Obstacle, StepStage
from stepgate.adapters.tensorflow import _internals
from stepgate.adapters.tensorflow.frame import TfFrame, choose_loss
from stepgate.adapters.tensorflow.hooks import watching
from stepgate.adapters.tensorflow.program import TfProgram
from stepgate.adapters.tensorflow.tape import EagerTape
from stepgate.adapters.tensorflow.variables import StepState, TfVariable, find_variables
from stepgate.adapters.unique_names import UniqueNames
from stepgate.agent.agent import Agent
from stepgate.agent.log import warn
from stepgate_common.errors import UnsupportedError
from stepgate_common.frame import Node

MAX_SEARCHES = 8
"""How often the whole heap is searched for the names of new variables."""
_NOT_RUN = Obstacle("An eager step's ops are known once it has run.", "`step`, or `stepi`.")
_NOT_TAPED = Obstacle(
    "Not all of the step's ops could be recorded, so it cannot be replayed.", LOOK
)


class EagerStep:
    """What the calls of one function share."""

    def __init__(self, function: Callable[..., Any], agent: Agent, copies: bool | None) -> None:
        self.function, self.agent, self.copies = function, agent, copies
        self.state = StepState((), ())
        self.known: dict[int, TfVariable] = {}
        """Those that the last call touched."""
        self._described: dict[int, tuple[str, bool]] = {}
        """The name of each that there is, and whether it is trainable. This keeps none alive."""
        self._searches = 0
        self._keys: set[int] = set()

    def written_size(self) -> int:
        """Before a first step, any variable may be one that it writes."""
        if self._searches:
            return self.state.size
        self.known = find_variables()
        return sum(each.size for each in self.known.values())

    def old_values(self) -> dict[TfVariable, Any]:
        """Before a first step, that is all there are. Only those that it writes are copied."""
        if self._searches:
            return self.state.copies()
        self.known = self.known or find_variables()
        return {each: each.read() for each in self.known.values()}

    def learn(self, tape: EagerTape) -> StepState:
        new = tape.variables.keys() - self.known.keys()
        if new - self._described.keys() or not self._searches:
            self._search()
        for key in new & self._described.keys():
            tape.variables[key].name, tape.variables[key].trainable = self._described[key]
        self.known = tape.variables
        if list(tape.written) != self.state.written or self.known.keys() != self._keys:
            self.state = StepState(list(self.known.values()), list(tape.written))
            self._keys = set(self.known)
        return self.state

    def _search(self) -> None:
        self._searches += 1
        if self._searches <= MAX_SEARCHES:
            found = find_variables().items()
            self._described = {key: (each.name, each.trainable) for key, each in found}
        elif self._searches == MAX_SEARCHES + 1:
            warn("a watched step keeps making variables. Those made from now on are not checked.")


class EagerFrame(TfFrame):
    _tape: EagerTape | None = None

    def __init__(
        self, step: EagerStep, call: tuple[Any, Any], named: list[tuple[str, Any]]
    ) -> None:
        """`named` are the leaves of the `call`'s arguments."""
        super().__init__(step.state, step.copies, has_peers=step.agent.identity.world_size > 1)
        self._step, self._call = step, call
        self.info.partial, self.info.training = True, step.state.trains or not step.known
        names = UniqueNames([LOSS, *step.state.named])
        self._arguments = {
            names.unique(name): each
            for name, each in named
            if isinstance(each, tf.Tensor | np.ndarray)
        }

    @property
    def arguments(self) -> dict[str, Any]:
        return self._arguments

    def replace_argument(self, name: str, value: Any) -> None:
        old = self._arguments[name]
        if not any(each is old for each in tf.nest.flatten(self._call)):
            raise UnsupportedError(f"{name} is a part of a composite tensor, so it cannot be set.")
        new = self._arguments[name] = tf.constant(value, old.dtype) if tf.is_tensor(old) else value
        self._call = tf.nest.map_structure(lambda each: new if each is old else each, self._call)

    def written_size(self) -> int:
        return self._step.written_size()

    def old_values(self) -> dict[TfVariable, Any]:
        return self._step.old_values()

    def execute(self) -> None:
        step, (args, kwargs) = self._step, self._call
        tape = self._tape = EagerTape(step.known, self._before, step.agent.containment)
        try:
            with watching(tape=tape):
                self.result = step.function(*args, **kwargs)
        finally:
            with step.agent.containment:
                self.state, self._replay, self._failure = step.learn(tape), None, None
                self._before = tape.before
        with step.agent.containment:
            named = _internals.with_paths(self.result)
            place = choose_loss(named, tape.trained)
            self._loss, self.info.partial = None if place is None else named[place][1], False

    def release(self) -> None:
        super().release()
        self._tape, self._call, self._arguments = None, ((), {}), {}

    def obstacle(self) -> Obstacle | None:
        if self.stage is StepStage.READY:
            return _NOT_RUN
        return _NOT_TAPED if self._tape and not self._tape.is_whole else super().obstacle()

    def afterwards(self) -> Iterable[Node]:
        return [*self._replayed_ops()[0], *self.outcomes()]

    def program(self) -> TfProgram:
        assert self._tape is not None
        program = self._tape.program
        if self._loss is not None:
            program.results = [key := _internals.key_of(self._loss)]
            if not any(key in call.outputs for call in self._tape.calls):
                program.given[key] = self._loss
        return program
