"""Say where the training thread is. This runs on the link's thread, so it works during a hang."""

import reprlib
import sys
import threading
import traceback
from types import FrameType

from stepgate.agent import long_tasks
from stepgate.agent.activity import Activity
from stepgate.agent.usercode import MAX_FRAMES, is_user_file, with_text
from stepgate_common.errors import StepgateError
from stepgate_common.frame import Location
from stepgate_protos.v1.inspect_pb2 import Stacks, StacksQuery

MAX_LOCALS = 60
_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_NOT_DATA = ("module", "function", "type", "builtin_function_or_method")


def describe_stack(activity: Activity, query: StacksQuery) -> Stacks:
    """Describe the training thread's stack, or the one that a crash unwound."""
    if activity.crash is not None:
        frames = list(traceback.walk_tb(activity.crash.__traceback__))[::-1]
    else:
        threads = sys._current_frames()
        innermost = threads.get(activity.thread) or threads.get(threading.main_thread().ident or 0)
        frames = list(traceback.walk_stack(innermost)) if innermost else []
    stacks = Stacks()
    mine: list[FrameType] = []
    for frame, line in frames:
        code = frame.f_code
        if is_user_file(code.co_filename):
            if len(mine) < MAX_FRAMES:
                mine.append(frame)
                at = Location(code.co_filename, line or 0, code.co_name)
                stacks.training.append(with_text(at))
        elif not mine:
            module = str(frame.f_globals.get("__name__", ""))
            name = getattr(
                code, "co_qualname", code.co_name
            )  # Python 3.10 has the plain one alone.
            if module.startswith("stepgate.agent."):
                stacks.calling = ""  # What holds a rank is our call, and not the script's.
            # A decorator's wrapper says less than the function that it wraps.
            elif not module.startswith("stepgate") and "<locals>" not in name:
                stacks.calling = f"{module}.{name}"
    if activity.loader is not None and (loader := activity.loader()) is not None:
        stacks.loading = True
        if loader.process:
            stacks.loader.CopyFrom(loader)
    if query.work:
        called = [frame for frame, _ in frames]
        stacks.long_task = long_tasks.long_task(called, activity, loading=stacks.loading)
        stacks.cpu_seconds, stacks.written_bytes = long_tasks.work_done()
        text = stacks.training[0].text if mine else ""
        stacks.interactive = not mine or long_tasks.waits_for_a_person(called, text)
        if not stacks.loading:
            stacks.other_work = long_tasks.other_work(called, text, activity)
    if query.HasField("locals_of"):
        if query.locals_of >= len(mine):
            raise StepgateError(f"This stack has {len(mine)} frames, numbered from 0.")
        for name, value in list(mine[query.locals_of].f_locals.items()):
            shown = not name.startswith("__") and type(value).__name__ not in _NOT_DATA
            if shown and len(stacks.locals) < MAX_LOCALS:
                stacks.locals[name] = _describe(value)
    return stacks


def _describe(value: object) -> str:
    """Describe a value without its `repr`, which could wait for a device or run the user's code."""
    kind = type(value)
    if kind in _PLAIN:
        return reprlib.repr(value)
    if isinstance(value, list | tuple | dict | set):
        return f"{kind.__name__} of {len(value)}"
    library = kind.__module__.partition(".")[0]
    if library in ("numpy", "torch", "jax", "jaxlib") and hasattr(kind, "shape"):
        shape, dtype = getattr(value, "shape"), getattr(value, "dtype", "")  # noqa: B009
        return f"{kind.__name__} {dtype}{list(shape)}"
    return kind.__name__
