"""What a rank's stack says that the script is calling."""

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
