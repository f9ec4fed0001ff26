"""The real PyTorch, less one private name: that costs a feature and a line, and never the job."""

from importlib.metadata import version

import pytest

from tests.adapters.torch.conftest import JOBS
from tests.support.processes import eventually
from tests.support.renaming import after, our_lines

SCRIPT = JOBS / "uses.py"
pytestmark = pytest.mark.stacks


@pytest.fixture
def without(lab):
    """Runs the job with and without the debugger. Returns our one line, and a console."""

    def without(name, *uses):
        server, program = lab.server("--no-hold"), after(f"rename('torch', {name!r})", SCRIPT)
        alone = lab.python(*program, *uses)
        debugged = lab.python(*program, *uses, env={"DEBUGGER": server.address})
        assert debugged.finish() == alone.finish() and debugged.stdout.endswith("nan\n")
        (said,) = our_lines(debugged.stderr)
        assert f"PyTorch {version('torch').partition('+')[0]}" in said and "Traceback" not in said
        return said, lab.console(server)

    return without


def last_word(console):
    eventually(lambda: console("wait")["stop"]["state"] == "ended")
    result = console("findings")
    (found,) = [*result["findings"], *result.get("warnings", ())]
    assert (found["kind"], found["step"]) == ("non_finite", 3)
    return found


@pytest.mark.parametrize(
    ("name", "uses"),
    [
        ("_engine_run_backward", []),
        ("_new_process_group_helper", ["group"]),
        ("_callback_from_stance", ["compiler"]),
        ("_module_info", ["group", "shards"]),
    ],
)
def test_a_job_that_cannot_be_followed_trains_undebugged(without, name, uses):
    said, console = without(name, *uses)
    assert name in said and "trains undebugged" in said
    assert not any(job["findings"] for job in console("jobs").get("jobs", ()))


def test_with_no_look_at_ops_a_nan_is_still_caught_and_no_op_is_blamed(without):
    said, console = without("_is_checkpoint_valid")
    assert "no op can be looked at" in said
    assert last_word(console)["op"] is None


@pytest.mark.parametrize(
    ("name", "lost"),
    [("_BaseDataLoaderIter", "epochs"), ("_num_yielded", "epochs"), ("_worker_loop", "no line")],
)
def test_the_op_is_still_named_where_a_lesser_feature_is_lost(without, line, name, lost):
    said, console = without(name)
    assert name in said and lost in said
    assert last_word(console)["line"] == line("uses.root")


def test_a_dropped_step_is_still_told_of_where_the_loss_scale_is_unknown(without):
    said, console = without("_scale", "scaler")
    assert "scale is unknown" in said
    assert last_word(console)["warning"]


def test_a_name_that_the_job_has_no_use_for_costs_nothing(lab, line):
    server = lab.server("--no-hold")
    program = after("rename('torch', '_new_process_group_helper', '_callback_from_stance')", SCRIPT)
    job = lab.python(*program, env={"DEBUGGER": server.address})
    job.finish()
    assert our_lines(job.stderr) == []
    assert last_word(lab.console(server))["line"] == line("uses.root")
