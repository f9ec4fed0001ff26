"""Reading the training thread's frames must not crash it, whatever it does meanwhile."""

import gc
import sys
from collections import UserDict

import pytest

from stepgate.agent.threads import variables_in

# Freeing a `Yielding` lets the training thread run, as freeing a tensor does. That thread then
# leaves its frames, and fills their memory with others.
SET_UP = """
import gc, queue, sys, threading
from stepgate.adapters.torch.context import context
from stepgate.adapters.torch.steps.gaps import Gaps
from stepgate.agent.activity import Activity
from stepgate.agent.script.answers import describe_values
from stepgate.agent.script.expressions import Readable
from stepgate.agent.script.frames import all_frames
from stepgate_protos.v1.inspect_pb2 import ScriptQuery

go, arrived, activity = queue.SimpleQueue(), queue.SimpleQueue(), Activity()

def advance():
    go.put(None)
    arrived.get(timeout=30)

class Yielding:
    def __del__(self):
        if threading.current_thread() is threading.main_thread():
            advance()

def deep(depth):
    first, second, third = [], [], []
    if depth:
        return deep(depth - 1)
    arrived.put(None)
    go.get()

def wide():
    a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w = ({} for _ in range(23))
    arrived.put(None)
    go.get()

def start(*functions):
    def train():
        while True:
            for function in functions:
                function()
    thread = threading.Thread(target=train, daemon=True)
    thread.start()
    activity.thread = context.thread = thread.ident
    arrived.get(timeout=30)

def look_for_gaps():
    gaps = Gaps()
    gaps.open()
    gaps._looks_left = 1
    gaps._look()
    return gaps._seen[0]

def variables():
    return describe_values(activity, ScriptQuery(), Readable.NONE).values
"""
COLLECTS_MEANWHILE = """
start(lambda: deep(400), wide)
gc.freeze()
for room in range(150):
    for _ in range(2):
        gc.collect()
        gc.disable()
        garbage = [Yielding(), threading.local()]
        garbage.append(garbage)
        del garbage
        gc.set_threshold(gc.get_count()[0] + room)
        gc.enable()
        assert {read} and gc.isenabled()
        gc.set_threshold(700)
gc.collect()
gc.disable()
assert {read} and not gc.isenabled()
"""
REPLACES_A_VARIABLE = """
def replaces():
    batch, count = Yielding(), 1
    arrived.put(None)
    go.get()
    batch, count = None, 2
    arrived.put(None)
    go.get()

start(replaces, wide)
variables()
advance()
gc.collect()
found = {each.name: each.value for each in variables()}
assert found == {"batch": "None", "count": "2"}, found
"""


def run(lab, tmp_path, program):
    (script := tmp_path / "reads.py").write_text(SET_UP + program)
    process = lab.start(sys.executable, script)
    assert process.wait() == 0


@pytest.mark.parametrize("read", ["all_frames(activity)", "look_for_gaps()", "variables()"])
def test_a_collection_that_falls_due_during_a_read_does_no_harm(lab, tmp_path, read):
    run(lab, tmp_path, COLLECTS_MEANWHILE.format(read=read))


def test_a_value_that_only_the_last_read_kept_is_not_freed_during_the_next(lab, tmp_path):
    run(lab, tmp_path, REPLACES_A_VARIABLE)


def test_an_error_during_a_read_leaves_the_collector_on():
    class Unreadable(UserDict):
        def keys(self):
            raise OSError

    with pytest.raises(OSError):
        exec("read(here())", {"read": variables_in, "here": sys._getframe}, Unreadable())
    assert gc.isenabled()
