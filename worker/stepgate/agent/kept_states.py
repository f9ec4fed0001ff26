"""`--keep-weights`: copies of the weights and the optimizer's state, for `rewind`."""

import psutil

from stepgate.agent.interface import KeptState, LiveFrame
from stepgate.agent.log import warn
from stepgate_common.errors import StepgateError, UnsupportedError
from stepgate_protos.v1.worker_pb2 import Directive

FREE_SHARE = 0.25
"""Whatever the budget, one copy takes no more than this share of the machine's free memory."""


class KeptStates:
    """The training thread changes it. The link's reads `steps` and `trouble`."""

    def __init__(self) -> None:
        self.steps: tuple[int, ...] = ()
        self.trouble = ""
        self._states: dict[int, KeptState] = {}
        self._given_up = False

    def keep(self, frame: LiveFrame, step: int, directive: Directive) -> None:
        """Older states go first, so that the budget holds at every moment."""
        if self._given_up:
            return
        orders, states = directive.orders, self._states
        size = max((state.nbytes for state in states.values()), default=0)
        fitting = min(orders.keep_count, orders.keep_bytes // size) if size else orders.keep_count
        before = directive.keep_before if directive.HasField("keep_before") else -1
        pinned = max((each for each in states if each <= before), default=None)
        for old in [each for each in states if each != pinned][: max(0, len(states) + 1 - fitting)]:
            del states[old]
        try:
            if len(states) < max(fitting, 1):
                room = orders.keep_bytes - sum(state.nbytes for state in states.values())
                states[step] = self._copy(frame, room)
            if fitting < orders.keep_count:
                self.trouble = f"only {fitting} of {size >> 20:,} MiB each fit --keep-size"
        except StepgateError as error:
            self._given_up = isinstance(error, UnsupportedError)
            if not self.trouble:
                warn(f"the weights of step {step} were not kept: {error}")
            self.trouble = str(error)
        self.steps = tuple(states)

    def _copy(self, frame: LiveFrame, room: int) -> KeptState:
        free = int(psutil.virtual_memory().available * FREE_SHARE)
        if (state := frame.keep_state(min(room, free))) is None:
            limit = "what --keep-size leaves" if room <= free else "a quarter of the free memory"
            raise StepgateError(f"they take over {min(room, free) >> 20:,} MiB, which is {limit}.")
        return state

    def restore(self, frame: LiveFrame, step: int) -> None:
        if step not in self._states:
            raise StepgateError(f"The state of step {step} is no longer kept.")
        self._states[step].restore(frame)
