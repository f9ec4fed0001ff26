"""Say where the training thread is. This runs on the link's thread, so it works during a hang."""

from stepgate.agent import long_tasks
from stepgate.agent.activity import Activity
from stepgate.agent.script.frames import MAX_FRAMES, all_frames, is_shown
from stepgate.agent.usercode import is_ours, with_text
from stepgate_protos.v1.inspect_pb2 import Stacks, StacksQuery


def describe_stack(activity: Activity, query: StacksQuery) -> Stacks:
    """Describe the training thread's stack, or the one that an error unwound."""
    frames, stacks = all_frames(activity), Stacks()
    mine = stacks.training
    for each in frames:
        code = each.frame.f_code
        if is_shown(each.frame, activity, libraries=query.libraries):
            if len(mine) < MAX_FRAMES:
                mine.append(with_text(each.location))
        elif not mine:
            module = str(each.frame.f_globals.get("__name__", ""))
            name = getattr(code, "co_qualname", code.co_name)  # Python 3.10 has no such name.
            if module.startswith("stepgate.agent."):
                stacks.calling = ""  # What holds a rank is our call, and not the script's.
            # A decorator's wrapper says less than the function that it wraps.
            elif not (module.startswith("stepgate") or is_ours(code)) and "<locals>" not in name:
                stacks.calling = f"{module}.{name.replace('._wrapped_call_impl', '.__call__')}"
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
    return stacks
