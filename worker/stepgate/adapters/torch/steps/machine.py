"""What is a run, and what is a step: one state machine, fed by what the script is seen to do."""

from enum import IntEnum, auto


class Phase(IntEnum):
    """Where a step is."""

    READY = auto()  # Nothing has been computed since the last update.
    FORWARD = auto()
    BACKWARD = auto()
    GRADIENTS = auto()  # A backward pass is over.
    UPDATE = auto()  # Inside an optimizer's step.
    WRITING = auto()  # The script is changing its weights by itself.


class Run(IntEnum):
    """What the agent has been told of."""

    NONE = auto()
    UNCLAIMED = auto()  # A run that no model began. The first to be called takes it over.
    TRAINING = auto()
    EVALUATING = auto()


class Event(IntEnum):
    BATCH = auto()  # A loader is asked for one.
    MODEL = auto()  # A model is called, with gradients wanted.
    EVALUATION = auto()
    EVALUATED = auto()
    OPS = auto()  # An op outside any model makes something that wants a gradient.
    RECEIVE = auto()  # A later stage of a pipeline waits for its input.
    GRAPH_DROPPED = auto()  # A forward pass has come to nothing.
    BACKWARD = auto()
    BACKWARD_DONE = auto()
    UPDATE = auto()
    UPDATE_DONE = auto()
    UPDATED_IN_BACKWARD = auto()  # Hooks stepped optimizers, in the pass that has just ended.
    WRITE = auto()  # The first write to a weight, in a job with no optimizer.
    WRITES_DONE = auto()
    ENTER = auto()  # `with stepgate.step():`
    EXIT = auto()
    ABANDON = auto()  # That block ends in an error.


class Action(IntEnum):
    END_RUN = auto()
    BEGIN_RUN = auto()
    FINISH_WRITES = auto()
    JUDGE_UNSEEN = auto()  # A step is over whose update was not seen.
    END_STEP = auto()
    END_STEP_LATE = auto()  # The next step has begun already.
    JOIN_LAST_STEP = auto()  # This update belongs to a step that has been counted.


_PHASES = {
    Event.MODEL: Phase.FORWARD,
    Event.OPS: Phase.FORWARD,
    Event.GRAPH_DROPPED: Phase.READY,
    Event.BACKWARD: Phase.BACKWARD,
    Event.BACKWARD_DONE: Phase.GRADIENTS,
    Event.UPDATE: Phase.UPDATE,
    Event.UPDATE_DONE: Phase.READY,
    Event.WRITE: Phase.WRITING,
}
_ENDS_WRITES = {
    Event.WRITES_DONE: Action.END_STEP,
    Event.BATCH: Action.END_STEP,
    Event.MODEL: Action.END_STEP,
    Event.EVALUATION: Action.END_STEP,
    Event.ENTER: Action.END_STEP,
    Event.EXIT: Action.END_STEP,
    Event.OPS: Action.END_STEP_LATE,
    Event.BACKWARD: Action.END_STEP_LATE,
}
_NEEDS_A_RUN = frozenset({Event.RECEIVE, Event.BACKWARD, Event.UPDATE, Event.ENTER, Event.OPS})
_STATELESS = frozenset({Event.MODEL, Event.OPS, Event.BACKWARD, Event.BACKWARD_DONE})
"""What these do depends only on the run and the phase, so it is worked out once for each."""
_TRANSITIONS: dict[tuple[Event, Run, Phase], tuple[list[Action], Run, Phase]] = {}


class StepMachine:
    """A step ends with the last of the optimizers that took part in the step before.

    At first that is all of them. If one stays away, the step is ended by the next batch, or late,
    by another's second update. Inside `stepgate.step()`, only the end of the block ends it.
    Optimizers go by numbers.
    """

    def __init__(self) -> None:
        self.phase = Phase.READY
        self.run = Run.NONE
        self.blocks = 0
        """How many `stepgate.step()` blocks are open."""
        self.expected: set[int] = set()
        self._updated: set[int] = set()
        self._new_batch = False

    def on(self, event: Event, optimizer: int = 0, *, apart: bool = False) -> list[Action]:
        """Return what to do. An optimizer is `apart` if it shares no weight with those expected."""
        if event in _STATELESS and self.phase is not Phase.WRITING:
            key = event, self.run, self.phase
            if (known := _TRANSITIONS.get(key)) is None:
                known = _TRANSITIONS[key] = self._runs(event), self.run, _PHASES.get(event, key[2])
            actions, self.run, self.phase = known
            return actions
        actions = []
        if self.phase is Phase.WRITING and event in _ENDS_WRITES:
            self.phase = Phase.READY
            self._updated.add(0)
            actions += [Action.FINISH_WRITES, *self._end_step(_ENDS_WRITES[event])]
        if event is Event.UPDATE_DONE:
            actions += self._update_done(optimizer, apart)
        elif event is Event.UPDATE:
            if optimizer in self._updated:
                actions += self._end_step(Action.END_STEP_LATE)
        elif event is Event.UPDATED_IN_BACKWARD and not self.blocks:
            actions += [Action.JUDGE_UNSEEN, *self._end_step(Action.END_STEP)]
        elif event is Event.BATCH:
            actions += self._end_step(Action.END_STEP) if self._updated else []
            self._new_batch = True
        elif event is Event.ENTER or event is Event.EXIT or event is Event.ABANDON:
            actions += self._block(event)
        actions += self._runs(event)
        self.phase = _PHASES.get(event, self.phase)
        return actions

    def _runs(self, event: Event) -> list[Action]:
        before = self.run
        if event is Event.MODEL or event is Event.EVALUATION:
            self.run = Run.TRAINING if event is Event.MODEL else Run.EVALUATING
            if before is Run.UNCLAIMED:
                return []
            return [Action.END_RUN] * (before is not Run.NONE) + [Action.BEGIN_RUN]
        if event is Event.EVALUATED and before is Run.EVALUATING:
            self.run = Run.NONE
            return [Action.END_RUN]
        if event is Event.OPS and before is Run.TRAINING and self.phase is Phase.GRADIENTS:
            self.run = Run.UNCLAIMED
            return [Action.END_RUN, Action.BEGIN_RUN]
        if event is Event.BACKWARD:
            self.run = Run.TRAINING
        elif before is Run.NONE and event in _NEEDS_A_RUN:
            self.run = Run.UNCLAIMED
        return [Action.BEGIN_RUN] * (before is Run.NONE and event in _NEEDS_A_RUN)

    def _update_done(self, optimizer: int, apart: bool) -> list[Action]:
        rare = self.expected and optimizer not in self.expected
        if rare and apart and not (self._updated or self._new_batch or self.blocks):
            self.expected.add(optimizer)  # Such as a GAN's generator's.
            return [Action.JOIN_LAST_STEP]
        self._updated.add(optimizer)
        return self._end_step(Action.END_STEP) if self.expected <= self._updated else []

    def _block(self, event: Event) -> list[Action]:
        if event is Event.ENTER:
            ended = self._end_step(Action.END_STEP) if self._updated else []
            self.blocks += 1
            return ended
        self.blocks -= 1
        if self.blocks or (event is Event.ABANDON and not self._updated):
            return []
        return [Action.JUDGE_UNSEEN] * (not self._updated) + self._end_step(Action.END_STEP)

    def _end_step(self, how: Action) -> list[Action]:
        if self.blocks:
            return []
        self.expected = self._updated - {0} or self.expected
        self._updated, self._new_batch = set(), False
        if how is Action.END_STEP:
            self.run, self.phase = Run.NONE, Phase.READY
        return [how]
