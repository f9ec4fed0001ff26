"""The real JAX, less one private name: that costs one feature and one line, and never the job."""

from pathlib import Path

import jax
import pytest

from tests.support.fixtures import line_of
from tests.support.processes import eventually
from tests.support.renaming import after, our_lines

pytestmark = pytest.mark.frameworks
SCRIPT = Path(__file__).with_name("scanning.py")
BAD_STEP = 2
NO_REPLAY = {
    "jit options": "rename('jax', '_jit_info')",
    "binding": "rename('jax', 'get_bind_params')",
    "literals": "import jax.extend.core; del jax.extend.core.Literal",
}
NO_FRAMES = "from jaxlib import _jax; del _jax.Traceback.frames"


def run_without(lab, statement, lost):
    """Return the job's finding, once its bad step is skipped and it has ended as it should."""
    server = lab.server()
    process = lab.python(*after(statement, SCRIPT), env={"STEPGATE_ADDRESS": server.address})
    console = lab.console(server)
    eventually(lambda: console("jobs").get("jobs") or process.popen.poll() is not None)
    assert process.popen.poll() is None, process.stderr
    console("wait")
    (finding,) = console("continue")["findings"]
    assert (finding["kind"], finding["step"]) == ("non_finite", BAD_STEP)
    console("skip")
    console("detach")
    assert process.finish() == "True\n"
    (line,) = our_lines(process.stderr)
    assert f"JAX {jax.__version__}" in line and lost in line
    return finding


@pytest.mark.parametrize("removal", NO_REPLAY.values(), ids=NO_REPLAY)
def test_with_no_replay_a_nan_is_still_caught_and_no_op_is_blamed(lab, removal):
    finding = run_without(lab, removal, "checked but not replayed")
    assert (finding["op"], finding["evidence"]) == (None, "observed")
    assert f"JAX {jax.__version__}, the step cannot be replayed" in finding["message"]


def test_a_loop_that_cannot_be_opened_is_one_op(lab):
    finding = run_without(lab, "rename('jax', 'jaxpr_as_fun')", "a loop or a branch as one op")
    assert (finding["op"], finding["evidence"]) == ("loss_fn/scan", "replayed")


def test_with_no_tracebacks_the_op_is_named_but_not_its_line(lab):
    finding = run_without(lab, NO_FRAMES, "no source line")
    assert finding["op"] == "scan/log" and not finding["line"]


def test_with_no_trace_state_only_time_is_lost(lab):
    finding = run_without(lab, "rename('jax', 'get_opaque_trace_state')", "a little longer")
    assert (finding["op"], finding["line"]) == ("turn/scan/log", line_of(SCRIPT, "log"))
