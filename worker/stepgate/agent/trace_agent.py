"""The agent under `stepgate trace`. It has no server: it writes files, and then ends the job."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from stepgate.agent.agent import Agent
from stepgate.agent.containment import contained
from stepgate.agent.identity import Identity
from stepgate.agent.interface import (
    UNKNOWN,
    LiveFrame,
    Observation,
    ProcessGroups,
    Sentinels,
    Verdict,
)
from stepgate.agent.log import warn
from stepgate.agent.script_values import told
from stepgate.agent.trace_writer import TraceWriter
from stepgate_common.errors import StepgateError
from stepgate_common.frame import Node
from stepgate_common.history.rows import rows_to_proto
from stepgate_common.traces.files import VERSION, StepRange, file_of
from stepgate_common.transport.address import parse_address
from stepgate_protos.v1.finding_pb2 import RankStack
from stepgate_protos.v1.trace_pb2 import TracedStep

PEER_SECONDS = 30.0
"""How long a rank waits for the others' last files, so that it leaves none in a collective."""
MAX_ROWS = 2**16


class TracingAgent(Agent):
    """It judges nothing and never holds, so a NaN is traced like any other value."""

    finds_faults = False

    def __init__(self, folder: Path, steps: StepRange, identity: Identity, framework: str) -> None:
        super().__init__([parse_address(1)], identity, framework)  # It is never dialled.
        self._folder, self._steps, self._framework = folder, steps, framework
        self._ending = False

    @property
    def trip_is_news(self) -> bool:
        return False

    @property
    def has_met_nan(self) -> bool:
        return True

    def join(
        self,
        groups: ProcessGroups | None = None,
        loader: Callable[[], RankStack | None] | None = None,
    ) -> None:
        pass

    def run(self, frame: LiveFrame) -> None:
        self._activity.run += 1
        self._activity.training = frame.info.training
        if self._told_step is not None:
            self._count_from(self._told_step)
        if self._place >= self._steps.stop and (frame.info.training or self._ending):
            if not self.steps_done:
                warn(f"the job begins at step {self.step}, after the steps that were asked for.")
            raise SystemExit(0)
        self._follow()

    def before_update(self, frame: LiveFrame, sentinels: Sentinels) -> Verdict:
        self._updating = True
        return Verdict.APPLY

    @contained
    def step_done(
        self, frame: LiveFrame, *, ends_run: bool = True, load_seconds: float = UNKNOWN
    ) -> None:
        step, writer, self.trace = self.step, self.trace, None
        if writer is not None:
            batches = [each.rows for each in frame.batches()]
            if all(batches):
                writer.header.rows.extend(rows_to_proto(rows or (), MAX_ROWS) for rows in batches)
            writer.finish()
        told.rows, self._updating, self._activity.run_at_gate = None, False, self._activity.run
        self._gate.reach(1)
        if self._place >= self._steps.stop:
            self._ending, self.every_op = True, False
            self._wait_for_peers(step)
            raise SystemExit(0)
        self._follow()

    @property
    def _place(self) -> int:
        return self.steps_done if self._steps.relative else self.step

    def _follow(self) -> None:
        self.every_op = self.active and self._steps.start <= self._place < self._steps.stop
        if self.every_op and self.trace is None:
            who = self.identity
            header = TracedStep(version=VERSION, framework=self._framework, program=who.program)
            header.rank, header.world_size = who.rank, who.world_size
            self.trace = TraceWriter(self._folder, header)
        if self.trace is not None:
            self.trace.header.step, self.trace.header.is_first = self.step, not self.steps_done

    def _wait_for_peers(self, step: int) -> None:
        deadline, pause = time.monotonic() + PEER_SECONDS, threading.Event()
        for rank in range(self.identity.world_size):
            while not file_of(self._folder, step, rank).exists() and time.monotonic() < deadline:
                pause.wait(0.02)

    def break_at(self, python: FrameType) -> None:
        pass

    def dropped(self, frame: LiveFrame, sentinels: Sentinels) -> None:
        pass

    def report(self, frame: LiveFrame, observation: Observation) -> None:
        pass

    def failed(self, frame: LiveFrame, error: BaseException, node: Node | None = None) -> None:
        pass

    def crashed(self, error: BaseException) -> None:
        pass

    def fail(self, error: Exception) -> None:
        """The job was started only to be traced, so it does not train on for days without that."""
        reason = str(error) if isinstance(error, StepgateError) else repr(error)
        warn(f"cannot go on tracing: {reason}")
        self.close()
        raise SystemExit(2)

    def close(self) -> None:
        writer, self.trace = self.trace, None
        if self.active and writer is not None:
            writer.abandon()
        self.active = self.every_op = False
