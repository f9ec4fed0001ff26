"""The protocol between a monitored session and its hooks."""

from typing import Any, NamedTuple


class SessionRunArgs(NamedTuple):
    """What a hook adds to the next run, or what the caller asked of it."""

    fetches: Any
    feed_dict: Any = None
    options: Any = None


class SessionRunValues(NamedTuple):
    """The values of a hook's own fetches, in the structure that it gave."""

    results: Any
    options: Any
    run_metadata: Any


class SessionRunContext:
    """The run that is about to happen, or just has."""

    def __init__(self, original_args: SessionRunArgs, session: Any) -> None:
        self.original_args = original_args
        self.session = session
        self.stop_requested = False

    def request_stop(self) -> None:
        """Make `should_stop()` true once this run is over."""
        self.stop_requested = True


class SessionRunHook:
    """Extends the runs of a monitored session or an estimator; override what you need."""

    def begin(self) -> None:
        """Called before the session exists: the last chance to add to the graph."""

    def after_create_session(self, session: Any, coord: Any) -> None:
        """Called with the raw session, once its variables are initialized or restored."""

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        """Called before each run; may return more to fetch and feed."""
        return None

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        """Called after each run that raised nothing."""

    def end(self, session: Any) -> None:
        """Called when the loop ends well or its input runs out, before the session closes."""
