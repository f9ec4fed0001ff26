"""What a rank's stack says that the script is calling."""

import sys
import threading

from stepgate.agent.activity import Activity
from stepgate.agent.stacks import describe_stack
from stepgate_protos.v1.inspect_pb2 import StacksQuery


def calling_from(module):
    """Describes this thread from inside a library function that `module` called for the script."""

    def defined_in(name, source):
        names = {"__name__": name}
        exec(compile(source, f"/site-packages/{name}.py", "exec"), names)
        return names["call"]

    library = defined_in("library", "def call(then, *args): return then(*args)")
    ours = defined_in(module, "def call(then, *args): return then(*args)")
    return ours(
        library, describe_stack, Activity(thread=threading.get_ident()), StacksQuery()
    ).calling


def test_the_wait_that_holds_a_rank_is_not_the_scripts_call():
    assert calling_from("stepgate.agent.gate") == ""


def test_a_call_that_an_adapter_wraps_is_the_scripts():
    assert calling_from("stepgate.adapters.torch.hooks") == "library.call"


COLLECTS_MEANWHILE = """
import gc, threading
from stepgate.agent.activity import Activity
from stepgate.agent.script.frames import all_frames

for room in range(12):
    activity = Activity()
    gc.collect()
    gc.disable()
    garbage = [threading.local()]
    garbage.append(garbage)
    del garbage
    gc.set_threshold(gc.get_count()[0] + room)
    gc.enable()
    assert (lambda: all_frames(activity))() and gc.isenabled()
    gc.set_threshold(700)
gc.disable()
assert all_frames(activity) and not gc.isenabled()
"""


def test_a_collection_that_falls_due_while_the_frames_are_read_freezes_nothing(lab):
    assert lab.start(sys.executable, "-c", COLLECTS_MEANWHILE).wait() == 0
