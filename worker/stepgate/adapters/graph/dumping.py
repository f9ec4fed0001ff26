"""tfdbg's dumping wrapper and hook: every run goes into a recording, with no server."""

import math
import os
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from stepgate.adapters.graph.frame import GraphFrame
from stepgate.adapters.graph.history import RunKind
from stepgate.adapters.graph.observer import kind_of, sentinels_of, squares_of
from stepgate.adapters.graph.wrappers import (
    DebugHook,
    DebugWrapperSession,
    WatchFn,
    on_threads,
    op_chooser,
)
from stepgate.agent import faults
from stepgate.agent.identity import discover
from stepgate.agent.interface import UNKNOWN, Sentinels
from stepgate.agent.log import warn
from stepgate.agent.usercode import source_lines, user_stack, with_text
from stepgate.graph.base.errors import CancelledError, OpError, OutOfRangeError
from stepgate.graph.runtime.executor import PlanRun
from stepgate_common.errors import RecordingError
from stepgate_common.frame import Node
from stepgate_common.inspection.inspector import Inspector
from stepgate_common.inspection.snapshot import capture
from stepgate_common.recording.writer import RecordingWriter
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Finding

MAX_FINDINGS = 10
_RUN_SHARE = 4
"""One run's values may take this part of the recording's budget."""


class Dumper:
    """Observes runs, and records each before its update. A failure to record stops only that."""

    def __init__(self, session_root: str | os.PathLike[str], watch_fn: WatchFn | None) -> None:
        self._choose_ops = op_chooser(watch_fn)
        self._root = root = Path(os.path.expanduser(session_root))
        if root.exists() and (not root.is_dir() or any(root.iterdir())):
            raise ValueError(f"session_root must be an empty folder, or absent: {root}")
        who = discover()
        self._hello = pb.Hello(
            job=who.job,
            rank=who.rank,
            world_size=who.world_size,
            host=socket.gethostname(),
            pid=os.getpid(),
            framework="graph",
            program=who.program,
        )
        self._writer: RecordingWriter | None = RecordingWriter(root)
        self._job = self._writer.add_job(who.job)
        self._lock = threading.Lock()
        self._step = self._runs = 0
        self._tripped = False
        self._findings: list[Finding] = []
        self._folders: deque[tuple[int, Path]] = deque()

    def observe(self, run: PlanRun, fetches: Any, feed_dict: Any) -> None:
        kind: RunKind | None = run.plan.notes
        if kind is None or not kind.listed:
            kind = kind_of(run)
        frame = GraphFrame(run, kind, lambda: self._step)
        run.record()
        began = time.perf_counter()
        try:
            run.compute()
        except (OutOfRangeError, CancelledError):
            raise
        except OpError as error:
            frame.error = error
            self._dump(frame, kind, (fetches, feed_dict), None)
            raise
        steps = kind.always_steps or run.will_step()
        seconds = time.perf_counter() - began if steps else None
        self._dump(frame, kind, (fetches, feed_dict), seconds)
        run.update()
        kind.runs += 1

    def _dump(
        self, frame: GraphFrame, kind: RunKind, asked: tuple[Any, Any], seconds: float | None
    ) -> None:
        """Record a run. `seconds` is how long it took if it makes a step, and otherwise None."""
        with self._lock:
            if (writer := self._writer) is None or os.getpid() != self._hello.pid:
                return
            try:
                sentinels = (
                    None
                    if seconds is None
                    else sentinels_of(frame.run, kind, squares_of(frame.run, kind))
                )
                self._write_run(writer, frame, asked, sentinels)
                if sentinels is not None and seconds is not None:
                    summary = pb.Summary(steps=[self._step], seconds=[seconds])
                    summary.load_seconds.append(UNKNOWN)
                    summary.losses.append(sentinels.loss)
                    if sentinels.known_loss != sentinels.known_loss:
                        summary.nan_steps.append(self._step)
                    writer.add_summaries([(self._job, 0, self._hello.rank, summary)])
                    self._step += 1
            except Exception as error:
                self._writer = None
                reason = str(error) if isinstance(error, RecordingError) else repr(error)
                warn(f"runs are no longer dumped, and training goes on: {reason}")

    def _write_run(
        self,
        writer: RecordingWriter,
        frame: GraphFrame,
        asked: tuple[Any, Any],
        sentinels: Sentinels | None,
    ) -> None:
        self._runs += 1
        stack = user_stack()
        inspector = Inspector(frame, self._step, source_lines, stop_files=[s.file for s in stack])
        finding = self._finding(frame, inspector, sentinels)
        place = pb.PLACE_RUN if sentinels is None else pb.PLACE_UPDATE
        at = pb.Position(step=self._step, run=self._runs, training=sentinels is not None)
        stop = pb.Stop(place=place, location=with_text(stack[0]) if stack else None)
        if finding:
            self._findings.append(finding)
            finding.id, finding.rank = len(self._findings), self._hello.rank
            stop.MergeFrom(pb.Stop(reason=pb.REASON_FAULT, finding=finding.id, op=finding.op))
            stop.location.MergeFrom(finding.location)
            writer.set_findings(self._job, self._findings)
        allows = self._choose_ops(*asked) if self._choose_ops else None

        def wanted(node: Node) -> bool:
            return allows is None or allows(frame.graph.get_operation_by_name(node.name))

        room = writer.max_bytes // _RUN_SHARE
        snapshot = capture(inspector, room, finding or Finding(), wanted=wanted, seconds=math.inf)
        writer.set_workers(self._job, [(self._hello, pb.Status(position=at, done=True))])
        runs = [(self._hello.rank, pb.Status(position=at, stop=stop), snapshot)]
        if (number := writer.add_stop(self._job, runs, evidence=bool(finding))) is not None:
            self._mark(number, writer.oldest_stop(), lasting=bool(finding))

    def _finding(
        self, frame: GraphFrame, inspector: Inspector, sentinels: Sentinels | None
    ) -> Finding | None:
        if len(self._findings) == MAX_FINDINGS:
            return None
        if frame.error is not None:
            return faults.exception(frame.error, self._step, frame.failed_node, inspector)
        if sentinels is None:
            return None
        was_tripped, self._tripped = self._tripped, bool(sentinels.bad)
        if self._tripped and not was_tripped:
            return faults.non_finite(inspector, sentinels, self._step)
        return None

    def _mark(self, stop: int, oldest: int, *, lasting: bool) -> None:
        """Make the run's folder for `DebugDumpDir`, and remove those of runs that were dropped."""
        folder = self._root / f"run_{time.time_ns() // 1000}_{stop - 1}"
        folder.mkdir()
        if not lasting:
            self._folders.append((stop, folder))
        while self._folders and self._folders[0][0] < oldest:
            with suppress(OSError):
                self._folders.popleft()[1].rmdir()


class DumpingDebugWrapperSession(DebugWrapperSession):
    """Records every run in a folder, for `stepgate open` and `DebugDumpDir`.

    An op's error always reaches the script, whatever `pass_through_operrors` says.
    """

    def __init__(
        self,
        sess: Any,
        session_root: str | os.PathLike[str],
        watch_fn: WatchFn | None = None,
        thread_name_filter: str | None = None,
        pass_through_operrors: bool | None = None,
    ) -> None:
        super().__init__(sess)
        self._observer = on_threads(Dumper(session_root, watch_fn), thread_name_filter)


class DumpingDebugHook(DebugHook):
    """The same, for a monitored session or an estimator."""

    def __init__(
        self,
        session_root: str | os.PathLike[str],
        watch_fn: WatchFn | None = None,
        thread_name_filter: str | None = None,
    ) -> None:
        self._observer = on_threads(Dumper(session_root, watch_fn), thread_name_filter)
