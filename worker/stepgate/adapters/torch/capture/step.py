"""The step that is held: its tape, its live trace if it has one, and its replays."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING, Any

from torch import Tensor

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.capture.call_sites import CallSites
from stepgate.adapters.torch.capture.replay import Replay
from stepgate.adapters.torch.capture.sandbox import Sandbox
from stepgate.adapters.torch.capture.shown import Shown
from stepgate.adapters.torch.capture.tape import Tape
from stepgate.adapters.torch.capture.trace import Trace
from stepgate.adapters.torch.capture.values import Values
from stepgate.adapters.torch.devices import Number
from stepgate.adapters.torch.distributed.peers import Peers
from stepgate.adapters.torch.distributed.shards import Weight, is_whole
from stepgate.adapters.torch.features import Feature
from stepgate.adapters.torch.modes import without_modes
from stepgate.adapters.torch.names import ModelNames
from stepgate.adapters.torch.sites import Site
from stepgate.agent.interface import LiveFrame
from stepgate_common.errors import StepgateError
from stepgate_common.frame import Node, RunInfo

if TYPE_CHECKING:
    from stepgate.agent.replays import JointReplays

_MID_STEP = "its weights are gathered for the step in progress"
_MID_CALL = "it stands inside a call whose ops were not traced. `locals` shows its tensors"


class Step(LiveFrame):
    """The step in progress, or at a gate the one just ended. The session keeps it up to date."""

    def __init__(self, names: ModelNames) -> None:
        self.info = RunInfo()
        self.step = 0
        self.call_sites = CallSites()
        self.replays: JointReplays | None = None
        self.trained: list[Weight] = []
        self.running: list[Weight] = []
        """The running statistics, which are wanted after their model may have gone."""
        self.update_site: Site = []
        self.update_kind = ""
        self.reduced_by = ""
        """The collective that last reduced gradients, if that was not an all-reduce."""
        self.every_op = False
        self.at_op = False
        """Whether the live trace is reporting an op."""
        self.mid_call = False
        """Whether it is held on a line inside a call, which a replay could only run to its end."""
        self.output: Any = None
        self.live: Trace | None = None
        self._names = names
        self.start_step()

    def start_step(self) -> None:
        self.end_trace()
        self.tape = Tape(self.call_sites)
        self.shipped: list[Number] = []
        """A total of each gradient that this rank has sent to another stage of a pipeline."""
        self.earlier: dict[Weight, Tensor] = {}
        self.batch: Any = None
        self.has_gradients = self.updated = False
        self.weights_moved = False
        """Whether an update came earlier in this step than the one being judged."""
        self.release()

    def end_trace(self) -> None:
        if self.live is not None:
            self.live.close()
        self.live = None

    def release(self) -> None:
        """Drop what is true of one stop only."""
        self._shown: Shown | None = None
        self._fetched: Shown | None = None
        self._variables: dict[str, Weight] | None = None
        self._optimizer_values: dict[str, Tensor] | None = None

    @property
    def is_spread(self) -> bool:
        return any(each.is_gathered or not is_whole(each.tensor) for each in self.trained)

    # What a stop shows.

    def is_enough(self, trace: Trace) -> bool:
        """Whether a live trace shows all that a replay would."""
        return trace.is_whole and (self.every_op or not trace.has_compiled)

    def live_view(self, trace: Trace) -> Shown:
        self.tape.micro_batches()
        numbers = {each.micro_batch for each in self.tape.passes if each.trace is trace}
        return Shown(trace, numbers.pop() if len(numbers) == 1 else None)

    def show(self, shown: Shown) -> Shown:
        self._shown, self.replayed = shown, shown.replayed
        self.reproduced = not shown.differs
        self.info.micro_batches = self.tape.micro_batches()
        self.info.micro_batch = shown.micro_batch
        return shown

    def shown(self) -> Shown:
        if self._shown is not None:
            return self._shown
        live = self.live
        if live is not None and (self.at_op or self.is_enough(live)):
            return self.show(self.live_view(live))
        return self.show(self._replay_alone(self._latest()))

    def _latest(self) -> int | None:
        """Return the last micro-batch that the tape has; None for a run that is still open."""
        kept = [each for each in self.tape.passes if each.entry]
        return None if self.tape.unfinished() or not kept else kept[-1].micro_batch

    def peers(self, micro_batch: int | None) -> Peers:
        replays, step = self.replays, self.step
        return Peers(lambda: replays.gather(step, micro_batch) if replays else None)

    def replay(
        self,
        micro_batch: int | None,
        peers: Peers,
        values: Values | None = None,
        sandbox: Sandbox | None = None,
    ) -> Shown:
        """For a micro-batch that the tape has let go, another stands in if peers may need it."""
        tape = self.tape
        passes = [] if micro_batch is None else tape.passes_of(micro_batch)
        lost = micro_batch is not None and not passes
        if lost and (last := self._latest()) is not None and len(peers.roster().ranks) > 1:
            passes = tape.passes_of(last)
        needed = {entry.number: entry for each in passes for entry in each.needs or ()}
        entries = tape.unfinished() if micro_batch is None else [needed[n] for n in sorted(needed)]
        with (
            without_modes(kernels=True),
            self.replays.replaying() if self.replays else nullcontext(),
        ):
            replay = Replay(self._names, sandbox or Sandbox(peers), values or Values(), entries)
            if not _internals.has(Feature.OPS):
                replay.obstacle = "no op of this PyTorch can be looked at"
            elif self.mid_call and self.live is None:
                replay.obstacle = _MID_CALL
            elif self.at_op and replay.trace.records.is_sharded:
                replay.obstacle = _MID_STEP
            elif entries:
                replay.run(passes, self.earlier)
        obstacle = "the tape has let that micro-batch go" if lost else replay.obstacle
        differs = replay.differs or peers.stood_in
        return Shown(replay.trace, micro_batch, obstacle, differs, replay.error, peers.stood_in)

    def _replay_alone(self, micro_batch: int | None, *how: Any) -> Shown:
        """Replay for a console. Peers are sent for only if a collective turns up."""
        with closing(self.peers(micro_batch)) as peers:
            return self.replay(micro_batch, peers, *how)

    def join_replay(self, step: int, micro_batch: int | None) -> None:
        if step != self.step:
            raise StepgateError("This rank is in another step.")
        latest = self._latest()
        micro_batch = latest if micro_batch is None else micro_batch
        with closing(self.peers(micro_batch)) as peers:
            peers.roster()
            shown = self.replay(micro_batch, peers)
        unshown = self._shown is None and self.live is None
        if unshown and micro_batch == latest and not shown.obstacle:
            self.show(shown)

    def with_compiled_ops(self) -> Sequence[Node]:
        if self.live is None or not self.live.has_compiled:
            return ()
        return self._replay_alone(self._latest()).graph().nodes
