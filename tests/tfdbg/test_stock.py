"""Real TensorFlow. Importing it is slow, so each process serves several checks."""

import signal
from pathlib import Path

import numpy as np
import pytest

from tests.support.processes import eventually
from tests.tfdbg.test_workers import all_held

pytestmark = pytest.mark.frameworks
JOB = Path(__file__).with_name("stock_job.py")
BAD_LINE = next(n for n, text in enumerate(JOB.read_text().split("\n"), 1) if "bad line" in text)


def test_the_wrapper_gets_the_whole_console(lab, tmp_path):
    server = lab.server()
    console = lab.console(server)
    job = lab.python(JOB, server.address, "nan", tmp_path / "returned.npz")
    assert console("wait")["stop"]["reason"] == "start"
    assert console("workers")["workers"][0]["pid"] == job.popen.pid

    console(f"break stock_job.py:{BAD_LINE} if min < 0")
    assert console("continue")["stop"]["op"] == "Log"
    assert console("stepi")["stop"]["op"] not in (None, "Log")
    console("delete")
    assert console("step 2")["stop"]["step"] == 2
    seen = {"odds1": console.tensor("odds"), "loss1": console.tensor("loss")}
    assert console.tensor("weights").shape == (3, 2)
    for line, word in [("li Log", "odds"), ("lo odds", "Log"), ("ps", "tf.log"), ("lt", "x:0")]:
        assert word in repr(console(f"{line} --all" if line in ("ps", "lt") else line))

    result = console("run -f has_inf_or_nan")
    (finding,) = result["findings"]
    assert (finding["op"], finding["step"], finding["line"]) == ("Log", 5, BAD_LINE)
    assert "tf.log(odds)" in finding["source"]
    assert "weights are intact" in result["stop"]["detail"]
    assert console("why")["findings"][0]["op"] == "Log"
    seen["odds5"] = console.tensor("odds")

    assert console("step 3")["stop"]["step"] == 8
    console("run")
    kinds = ("big", "text", "float16", "bfloat16", "float64", "int8", "int64", "bool", "complex64")
    seen.update({name: console.tensor(f"out_{name}") for name in kinds})
    assert "stock_job.py" in repr(console("ni pad_6999"))
    assert console("continue")["stop"]["reason"] == "finished"
    assert int(job.finish()) > 10 << 20, "the tracebacks are too small to prove anything"
    assert seen["big"].nbytes == 64 << 20
    with np.load(tmp_path / "returned.npz") as returned:
        for name, value in seen.items():
            assert np.array_equal(value, returned[name].astype(value.dtype)), name


def test_two_hooks_are_told_apart_and_released(lab):
    server = lab.server()
    console = lab.console(server)
    jobs = [lab.python(JOB, server.address, "hooks", rank) for rank in range(2)]
    pids = [job.popen.pid for job in jobs]

    def failed():
        return [job.stderr for job in jobs if job.popen.poll()]

    def two_steps_in(name):
        eventually(lambda: name in [row["job"] for row in console("jobs")["jobs"]] or failed())
        assert not failed(), failed()
        console(f"focus {name}")
        ranks = {row["pid"]: row["rank"] for row in all_held(console, 2)}
        assert console("step 2")["stop"]["workers"] == {"held": 2}
        return [ranks[pid] for pid in pids]

    for name in ("tensorflow", "ungated"):  # Told apart by their processes, and then by paths.
        first, second = two_steps_in(name)
        np.testing.assert_allclose(console.tensor("x", second), 2 * console.tensor("x", first))
        assert not console("diff weights")["diff"]["same"]
        assert not console("findings")["findings"]
        stop = console("until Log")["stop"]
        assert (stop["op"], stop["line"]) == ("Log", BAD_LINE if name == "tensorflow" else None)
        console("detach")

    assert two_steps_in("gated") == [0, 1]
    assert "Drop the path" in console("run -f has_inf_or_nan")["stop"]["detail"]
    console("detach")
    assert [job.finish() for job in jobs] == ["True\n" * 3] * 2
    assert not any("debug_io_utils" in job.stderr for job in jobs)


def test_a_clean_shutdown_lets_a_held_run_finish(lab):
    """The same process shows that TensorFlow can be imported after our packages."""
    server = lab.server()
    script = (
        "import stepgate, stepgate_client, stepgate_server.server\n"
        "import tensorflow.compat.v1 as tf\n"
        "from tensorflow.python import debug\n"
        "tf.disable_eager_execution()\n"
        "x = tf.placeholder(tf.float32)\n"
        f"session = debug.TensorBoardDebugWrapperSession(tf.Session(), {server.address!r})\n"
        "print(session.run(tf.reduce_sum(tf.cumsum(x, name='first')), {x: [3, 4]}))\n"
    )
    job, console = lab.python("-c", script), lab.console(server)
    console("wait")
    assert console("until first")["stop"]["op"] == "first"
    server.popen.send_signal(signal.SIGTERM)
    assert job.finish() == "10.0\n"


def test_our_packages_can_be_imported_after_tensorflow(lab):
    script = (
        "import tensorflow as tf\n"
        "import stepgate.tf, stepgate_client, stepgate_server.server\n"
        "print(tf.compat.v1.Event(step=3).step)\n"
    )
    assert lab.python("-c", script).finish() == "3\n"
