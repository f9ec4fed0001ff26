"""Threads that keep queues filled."""

import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from stepgate.graph.app import logging
from stepgate.graph.base import errors
from stepgate.graph.framework.default_graph import GraphKeys, add_to_collection, get_default_session
from stepgate.graph.runtime.observer import unobserved
from stepgate.graph.train.coordinator import Coordinator


class QueueRunner:
    """Runs each enqueue op in a loop on its own thread, and closes the queue after the last."""

    def __init__(
        self,
        queue: Any = None,
        enqueue_ops: Sequence[Any] | None = None,
        close_op: Any = None,
        cancel_op: Any = None,
        queue_closed_exception_types: Iterable[type[BaseException]] | None = None,
    ) -> None:
        if queue is None or not enqueue_ops:
            raise ValueError("Must provide queue and enqueue_ops.")
        self.queue, self.name, self.enqueue_ops = queue, queue.name, list(enqueue_ops)
        self.close_op = close_op or queue.close()
        self.cancel_op = cancel_op or queue.close(cancel_pending_enqueues=True)
        ends = queue_closed_exception_types or (errors.OutOfRangeError, errors.CancelledError)
        self.queue_closed_exception_types = tuple(ends)
        self.exceptions_raised: list[Exception] = []
        self._running: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def create_threads(
        self,
        sess: Any,
        coord: Coordinator | None = None,
        daemon: bool = False,
        start: bool = False,
    ) -> list[threading.Thread]:
        """Return the threads for this session: none if it already has them."""
        with self._lock:
            if self._running.get(sess.state):
                return []
            self._running[sess.state] = len(self.enqueue_ops)
        jobs: list[tuple[Any, ...]] = [(self._fill, sess, coord, op) for op in self.enqueue_ops]
        if coord:
            jobs.append((self._cancel_on_stop, sess, coord))
        threads = [
            threading.Thread(target=job, args=args, name=f"QueueRunner-{self.name}", daemon=daemon)
            for job, *args in jobs
        ]
        for thread in threads:
            if coord:
                coord.register_thread(thread)
            if start:
                thread.start()
        return threads

    def _fill(self, sess: Any, coord: Coordinator | None, enqueue_op: Any) -> None:
        try:
            with unobserved():
                while not (coord and coord.should_stop()):
                    sess.run(enqueue_op)
        except self.queue_closed_exception_types:
            pass
        except Exception as error:
            if sess._closed:
                return
            if coord:
                coord.request_stop(error)
            else:
                logging.error("Exception in QueueRunner %s: %s", self.name, error)
                self.exceptions_raised.append(error)
        finally:
            with self._lock:
                self._running[sess.state] -= 1
                last = not self._running[sess.state]
            if last:
                _run_unless_closed(sess, self.close_op)

    def _cancel_on_stop(self, sess: Any, coord: Coordinator) -> None:
        coord.wait_for_stop()
        _run_unless_closed(sess, self.cancel_op)


def _run_unless_closed(sess: Any, op: Any) -> None:
    try:
        with unobserved():
            sess.run(op)
    except (RuntimeError, errors.CancelledError):
        if not sess._closed:
            raise


def add_queue_runner(qr: QueueRunner, collection: str = GraphKeys.QUEUE_RUNNERS) -> None:
    add_to_collection(collection, qr)


def start_queue_runners(
    sess: Any = None,
    coord: Coordinator | None = None,
    daemon: bool = True,
    start: bool = True,
    collection: str = GraphKeys.QUEUE_RUNNERS,
) -> list[threading.Thread]:
    """Start the threads of all the graph's queue runners, and return them."""
    sess = sess or get_default_session()
    if sess is None:
        raise ValueError(
            "Cannot start queue runners: No default session is registered. "
            "Use `with sess.as_default()` or pass `sess=sess`."
        )
    if hasattr(sess, "should_stop"):
        return []  # A monitored session has started them itself.
    runners = sess.graph.get_collection(collection)
    return [t for runner in runners for t in runner.create_threads(sess, coord, daemon, start)]
