"""The older way to manage a training session, with threads that save in the background."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from stepgate.graph.base.errors import OutOfRangeError
from stepgate.graph.base.namespace import unsupported
from stepgate.graph.framework.default_graph import GraphKeys, get_default_graph
from stepgate.graph.framework.graph import Graph
from stepgate.graph.runtime.observer import unobserved
from stepgate.graph.train.checkpoint_state import StrPath, latest_checkpoint
from stepgate.graph.train.coordinator import STOP_GRACE_SECONDS, Coordinator, LooperThread
from stepgate.graph.train.event_file import FileWriter
from stepgate.graph.train.global_step import get_global_step
from stepgate.graph.train.global_step import global_step as read_step
from stepgate.graph.train.scaffold import DEFAULT_PARTS, Scaffold, prepare_session

USE_DEFAULT: Any = 0


class Supervisor:
    """Restores or initializes a session, starts its queues, and saves it now and then."""

    USE_DEFAULT = USE_DEFAULT

    def __init__(
        self,
        graph: Graph | None = None,
        ready_op: Any = USE_DEFAULT,
        ready_for_local_init_op: Any = USE_DEFAULT,
        is_chief: bool = True,
        init_op: Any = USE_DEFAULT,
        init_feed_dict: Any = None,
        local_init_op: Any = USE_DEFAULT,
        logdir: StrPath | None = None,
        summary_op: Any = USE_DEFAULT,
        saver: Any = USE_DEFAULT,
        global_step: Any = USE_DEFAULT,
        save_summaries_secs: float = 120,
        save_model_secs: float = 600,
        recovery_wait_secs: float = 30,
        stop_grace_secs: float = STOP_GRACE_SECONDS,
        checkpoint_basename: str = "model.ckpt",
        session_manager: Any = None,
        summary_writer: Any = USE_DEFAULT,
        init_fn: Callable[[Any], None] | None = None,
    ) -> None:
        unsupported(
            "tf.train.Supervisor",
            session_manager=session_manager,
            is_chief=None if is_chief else False,
        )
        self._graph = graph or get_default_graph()
        given = {
            "init_op": init_op,
            "ready_op": ready_op,
            "local_init_op": local_init_op,
            "summary_op": summary_op,
            "saver": saver,
        }
        with self._graph.as_default():
            parts = {k: DEFAULT_PARTS[k]() if v is USE_DEFAULT else v for k, v in given.items()}
            self.global_step = get_global_step() if global_step is USE_DEFAULT else global_step
        local_check = None if ready_for_local_init_op is USE_DEFAULT else ready_for_local_init_op
        self._scaffold = Scaffold(
            init_feed_dict=init_feed_dict,
            init_fn=None if init_fn is None else lambda _, session: init_fn(session),
            ready_for_local_init_op=local_check,
            **parts,
        )
        self.init_op, self.ready_op = parts["init_op"], parts["ready_op"]
        self.summary_op, self.saver = parts["summary_op"], parts["saver"]
        self.is_chief, self.coord = is_chief, Coordinator()
        self.save_summaries_secs, self.save_model_secs = save_summaries_secs, save_model_secs
        self._logdir, self._grace = logdir, stop_grace_secs
        if logdir:
            os.makedirs(logdir, exist_ok=True)
        self.save_path = os.path.join(logdir, checkpoint_basename) if logdir else None
        if summary_writer is USE_DEFAULT:
            summary_writer = FileWriter(logdir) if logdir else None
        self.summary_writer = summary_writer
        self.should_stop, self.request_stop = self.coord.should_stop, self.coord.request_stop
        self.wait_for_stop = self.coord.wait_for_stop
        self.stop_on_exception = self.coord.stop_on_exception
        self._graph.finalize()

    def prepare_or_wait_for_session(
        self,
        master: str = "",
        config: Any = None,
        wait_for_checkpoint: bool = False,
        max_wait_secs: float = 7200,
        start_standard_services: bool = True,
    ) -> Any:
        """Return a session that is ready to train."""
        unsupported("tf.train.Supervisor", wait_for_checkpoint=wait_for_checkpoint or None)
        self.coord.clear_stop()
        checkpoint = latest_checkpoint(self._logdir) if self._logdir else None
        with self._graph.as_default():
            session = prepare_session(self._scaffold, master, config, checkpoint)
        if self.summary_writer:
            self.summary_writer.add_graph(self._graph)
        if start_standard_services:
            self.start_standard_services(session)
        self.start_queue_runners(session)
        return session

    def start_standard_services(self, sess: Any) -> list[LooperThread]:
        """Start the threads that write summaries and checkpoints to `logdir`."""

        def summarize() -> None:
            with unobserved():
                self.summary_computed(sess, sess.run(self.summary_op))

        def save() -> None:
            self.saver.save(sess, self.save_path, global_step=self.global_step)

        threads = []
        if self._logdir and self.saver and self.save_model_secs:
            threads.append(self.loop(self.save_model_secs, save))
        has_summaries = self.summary_writer and self.summary_op is not None
        if self._logdir and has_summaries and self.save_summaries_secs:
            threads.append(self.loop(self.save_summaries_secs, summarize))
        return threads

    def start_queue_runners(self, sess: Any, queue_runners: Sequence[Any] | None = None) -> Any:
        if queue_runners is None:
            queue_runners = self._graph.get_collection(GraphKeys.QUEUE_RUNNERS)
        return [t for r in queue_runners for t in r.create_threads(sess, self.coord, True, True)]

    def loop(
        self,
        timer_interval_secs: float | None,
        target: Callable[..., Any],
        args: Any = None,
        kwargs: Any = None,
    ) -> LooperThread:
        """Call `target` at an interval, on a thread that stops with the supervisor."""
        return LooperThread.loop(self.coord, timer_interval_secs, target, args, kwargs)

    def summary_computed(self, sess: Any, summary: Any, global_step: int | None = None) -> None:
        if not self.summary_writer:
            raise RuntimeError("Writing a summary requires a summary writer.")
        if global_step is None and self.global_step is not None:
            global_step = read_step(sess, self.global_step)
        self.summary_writer.add_summary(summary, global_step)

    def stop(
        self,
        threads: Any = None,
        close_summary_writer: bool = True,
        ignore_live_threads: bool = False,
    ) -> None:
        """Stop the threads, and raise what any of them raised."""
        self.coord.request_stop()
        try:
            self.coord.join(threads, self._grace, ignore_live_threads)
        finally:
            if close_summary_writer and self.summary_writer:
                self.summary_writer.close()

    @contextlib.contextmanager
    def managed_session(
        self,
        master: str = "",
        config: Any = None,
        start_standard_services: bool = True,
        close_summary_writer: bool = True,
    ) -> Iterator[Any]:
        """Yield a ready session. Running out of input ends the block quietly."""
        session = self.prepare_or_wait_for_session(
            master, config, start_standard_services=start_standard_services
        )
        try:
            yield session
        except Exception as error:
            was_stopping = self.should_stop()
            self.request_stop(error)
            if was_stopping and not isinstance(error, OutOfRangeError):
                raise
        finally:
            try:
                self.stop(close_summary_writer=close_summary_writer)
            finally:
                session.close()
