"""Sessions that initialize or restore themselves, run hooks, and know when to stop."""

from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any

from typing_extensions import Self

from stepgate.graph.base.errors import OutOfRangeError
from stepgate.graph.base.namespace import unsupported
from stepgate.graph.framework.default_graph import get_default_graph
from stepgate.graph.framework.graph import Graph
from stepgate.graph.runtime.config import RunMetadata
from stepgate.graph.train.checkpoint_state import StrPath, latest_checkpoint
from stepgate.graph.train.coordinator import STOP_GRACE_SECONDS, Coordinator
from stepgate.graph.train.queue_runner import start_queue_runners
from stepgate.graph.train.saving_hooks import CheckpointSaverHook, StepCounterHook, SummarySaverHook
from stepgate.graph.train.scaffold import Scaffold, prepare_session
from stepgate.graph.train.session_run_hook import (
    SessionRunArgs,
    SessionRunContext,
    SessionRunValues,
)

DEFAULT_CHECKPOINT_SECONDS = 600
DEFAULT_SUMMARY_STEPS = 100
_END_OF_INPUT = (OutOfRangeError, StopIteration)
_DEFAULT: Any = object()


def checked_hooks(hooks: Iterable[Any] | None) -> list[Any]:
    """Return the hooks as a new list. Anything with a hook's methods is one."""
    if hasattr(hooks, "before_run"):
        raise TypeError(f"Hooks must be given as a list: [{type(hooks).__name__}(...)].")
    listed = list(hooks or ())
    for hook in listed:
        if isinstance(hook, type) or not hasattr(hook, "before_run"):
            raise TypeError(f"All hooks must be SessionRunHook instances, given: {hook!r}")
    return listed


class ChiefSessionCreator:
    """Makes a session from the newest checkpoint, or from the initializers if there is none."""

    def __init__(
        self,
        scaffold: Scaffold | None = None,
        master: str = "",
        config: Any = None,
        checkpoint_dir: StrPath | None = None,
        checkpoint_filename_with_path: str | None = None,
    ) -> None:
        if checkpoint_dir and checkpoint_filename_with_path:
            raise ValueError(
                "Can not provide both checkpoint_dir and checkpoint_filename_with_path."
            )
        self._scaffold, self._master, self._config = scaffold or Scaffold(), master, config
        self._folder, self._checkpoint = checkpoint_dir, checkpoint_filename_with_path

    def create_session(self) -> Any:
        checkpoint = latest_checkpoint(self._folder) if self._folder else self._checkpoint
        return prepare_session(self._scaffold.finalize(), self._master, self._config, checkpoint)


class MonitoredSession:
    """A session with hooks. As a context it ends quietly when its input runs out."""

    def __init__(
        self,
        session_creator: Any = None,
        hooks: Iterable[Any] | None = None,
        stop_grace_period_secs: float = STOP_GRACE_SECONDS,
    ) -> None:
        self._hooks, self._grace = checked_hooks(hooks), stop_grace_period_secs
        self.graph: Graph = get_default_graph()
        self._was_finalized = self.graph.finalized
        self._coord = Coordinator(_END_OF_INPUT)
        self._stop_requested = False
        for hook in self._hooks:
            hook.begin()
        self._session = (session_creator or ChiefSessionCreator()).create_session()
        try:
            start_queue_runners(self._session, self._coord)
            for hook in self._hooks:
                hook.after_create_session(self._session, self._coord)
        except BaseException:
            self._close(call_hooks=False)
            raise

    @property
    def state(self) -> Any:
        """The raw session's state, which lets a Saver and a debug wrapper take this session."""
        return self._open_session().state

    def _open_session(self) -> Any:
        if self._session is None:
            raise RuntimeError("Attempted to use a closed Session.")
        return self._session

    def should_stop(self) -> bool:
        return self._session is None or self._stop_requested or self._coord.should_stop()

    def run(
        self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        """Run `fetches`, together with whatever the hooks ask for."""
        session = self._open_session()
        if self._stop_requested:
            raise RuntimeError("Run called even after should_stop requested.")
        context = SessionRunContext(SessionRunArgs(fetches, feed_dict), session)
        wanted, feeds = {-1: fetches}, dict(feed_dict or {})
        for index, hook in enumerate(self._hooks):
            if (request := hook.before_run(context)) is None:
                continue
            if request.fetches is not None:
                wanted[index] = request.fetches
            if request.feed_dict:
                if twice := feeds.keys() & request.feed_dict.keys():
                    raise RuntimeError(f"Same tensor is fed by a hook and by another: {twice}")
                feeds.update(request.feed_dict)
            options = options or request.options
        try:
            results = session.run(wanted, feeds, options, run_metadata)
        except OutOfRangeError:
            # A queue also runs dry when its runner fails, and that failure is the real cause.
            self._coord.raise_requested_exception()
            raise
        metadata = run_metadata or RunMetadata()
        for index, hook in enumerate(self._hooks):
            hook.after_run(context, SessionRunValues(results.get(index), options, metadata))
        self._stop_requested = context.stop_requested
        return results[-1]

    def close(self) -> None:
        self._close(call_hooks=True)

    def _close(self, call_hooks: bool) -> None:
        session = self._open_session()
        try:
            for hook in self._hooks if call_hooks else ():
                hook.end(session)
        finally:
            try:
                self._coord.request_stop()
                self._coord.join(stop_grace_period_secs=self._grace, ignore_live_threads=True)
            finally:
                self._session = None
                self.graph.finalized = self._was_finalized
                session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        ended_well = error is None or isinstance(error, _END_OF_INPUT)
        if self._session is not None:
            self._close(call_hooks=ended_well)
        return ended_well


class SingularMonitoredSession(MonitoredSession):
    """A monitored session that gives access to the raw one."""

    def __init__(
        self,
        hooks: Iterable[Any] | None = None,
        scaffold: Scaffold | None = None,
        master: str = "",
        config: Any = None,
        checkpoint_dir: StrPath | None = None,
        stop_grace_period_secs: float = STOP_GRACE_SECONDS,
        checkpoint_filename_with_path: str | None = None,
    ) -> None:
        creator = ChiefSessionCreator(
            scaffold, master, config, checkpoint_dir, checkpoint_filename_with_path
        )
        super().__init__(creator, hooks, stop_grace_period_secs)

    def raw_session(self) -> Any:
        return self._session


def _interval(seconds: Any, steps: Any, default: dict[str, Any]) -> dict[str, Any]:
    """Return a saving hook's interval arguments: none at all if saving is turned off."""
    if seconds is _DEFAULT and steps is _DEFAULT:
        return default
    given = {"save_secs": seconds, "save_steps": steps}
    return {key: value for key, value in given.items() if value is not _DEFAULT and value}


def MonitoredTrainingSession(
    master: str = "",
    is_chief: bool = True,
    checkpoint_dir: StrPath | None = None,
    scaffold: Scaffold | None = None,
    hooks: Sequence[Any] | None = None,
    chief_only_hooks: Sequence[Any] | None = None,
    save_checkpoint_secs: float | None = _DEFAULT,
    save_summaries_steps: int | None = _DEFAULT,
    save_summaries_secs: float | None = _DEFAULT,
    config: Any = None,
    stop_grace_period_secs: float = STOP_GRACE_SECONDS,
    log_step_count_steps: int | None = 100,
    max_wait_secs: float = 7200,
    save_checkpoint_steps: int | None = _DEFAULT,
    summary_dir: StrPath | None = None,
    save_graph_def: bool = True,
) -> MonitoredSession:
    """Return a session that resumes from `checkpoint_dir`, and saves there as it trains."""
    # With no parameter server, nobody would initialize the variables of a worker that waits.
    unsupported("tf.train.MonitoredTrainingSession", is_chief=None if is_chief else False)
    scaffold = scaffold or Scaffold()
    own = checked_hooks(chief_only_hooks)
    if summary_dir := summary_dir or checkpoint_dir:
        if log_step_count_steps:
            own.append(StepCounterHook(log_step_count_steps, output_dir=summary_dir))
        default = {"save_steps": DEFAULT_SUMMARY_STEPS}
        if every := _interval(save_summaries_secs, save_summaries_steps, default):
            own.append(SummarySaverHook(output_dir=summary_dir, scaffold=scaffold, **every))
    default = {"save_secs": DEFAULT_CHECKPOINT_SECONDS}
    if checkpoint_dir and (
        every := _interval(save_checkpoint_secs, save_checkpoint_steps, default)
    ):
        own.append(
            CheckpointSaverHook(
                checkpoint_dir, scaffold=scaffold, save_graph_def=save_graph_def, **every
            )
        )
    creator = ChiefSessionCreator(scaffold, master, config, checkpoint_dir)
    return MonitoredSession(creator, own + checked_hooks(hooks), stop_grace_period_secs)
