"""Real scripts under tf_debug, with a real server and console."""

import pytest

from stepgate import tf, tf_debug
from stepgate_common.errors import AddressError

SCRIPT = """
import sys, threading
import numpy as np
from stepgate import tf, tf_debug

how, address, bad_rank = sys.argv[1:]
tf.set_random_seed(1)
x = tf.placeholder(tf.float32, [2], name="x")
w = tf.Variable([1.0, 2.0], name="w")
loss = tf.reduce_sum(tf.square(w * tf.log(x, name="log") + tf.random_normal([2])), name="loss")
grad = tf.mpi.all_reduce(tf.gradients(loss, w)[0], average=True)
train = tf.train.GradientDescentOptimizer(0.1).apply_gradients([(grad, w)])
if how == "hook":
    sess = tf.train.MonitoredTrainingSession(hooks=[tf_debug.TensorBoardDebugHook(address)])
else:
    sess = tf.Session()
    sess.run(w.initializer)
if how == "wrapper":
    sess = tf_debug.TensorBoardDebugWrapperSession(sess, address, thread_name_filter="Main")
    sess.add_tensor_filter("negative", lambda datum, tensor: np.any(tensor < 0))
    aside = threading.Thread(target=sess.run, args=[w], name="aside")
    aside.start()
    aside.join()
elif how == "watch_fn":
    only_logs = lambda fetches, feeds: tf_debug.WatchOptions(op_type_regex_allowlist="Log")
    sess = tf_debug.GrpcDebugWrapperSession(sess, [address], only_logs)
with sess:
    for step in range(5):
        bad = step == 3 and tf.mpi.rank() == int(bad_rank)
        sess.run(train, {x: [0.0 if bad else 0.5, 2.0]})
    print(sess.run(w).tobytes().hex())
"""


@pytest.fixture
def start(lab, tmp_path):
    """Start the script, and return it with a console at its first stop."""
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)

    def start(how, bad_rank=-1, ranks=1):
        if how == "plain":
            return lab.python(script, how, "", bad_rank), None
        server = lab.server()
        env = {"STEPGATE_ADDRESS": server.address} if how == "environment" else {}
        job = lab.python(script, how, server.address, bad_rank, ranks=ranks, env=env)
        console = lab.console(server)
        console("wait")
        return job, console

    return start


def test_stops_and_replays_leave_the_same_bits(start):
    plain, _ = start("plain")
    job, console = start("wrapper")
    assert console("run -f negative")["stop"]["op"] == "log"
    console("step 2")
    console("until loss")
    console("pt log")
    console("detach")
    assert job.finish() == plain.finish()


@pytest.mark.parametrize(("how", "ranks"), [("hook", 1), ("environment", 2)])
def test_a_nan_stops_the_job_at_its_rank_step_and_op(start, how, ranks):
    job, console = start(how, bad_rank=ranks - 1, ranks=ranks)
    stop = console("run -f has_inf_or_nan")["stop"]
    assert (stop["rank"], stop["step"], stop["op"]) == (ranks - 1, 3, "log")
    console("skip")
    console("detach")
    job.finish()


def test_watch_options_limit_the_ops_that_are_seen(start):
    _, console = start("watch_fn")
    assert console("stepi")["stop"]["op"] == "log"


def test_a_wrapper_forwards_and_becomes_the_default(monkeypatch, agent):
    monkeypatch.setattr("stepgate.adapters.graph.wrappers.agent_for", lambda *args: agent)
    raw = tf.Session(graph=tf.Graph())
    with tf_debug.TensorBoardDebugWrapperSession(raw, "6064") as wrapper:
        assert (wrapper.graph, tf.constant(2).eval()) == (raw.graph, 2)
        assert agent.events == ["run", "run_done"]
    with pytest.raises(RuntimeError, match="closed"):
        raw.run([])


def test_bad_arguments_fail_at_once(sess):
    with pytest.raises(AddressError):
        tf_debug.TensorBoardDebugWrapperSession(sess, "host:port")
    with pytest.raises(TypeError, match="Expected a session"):
        tf_debug.GrpcDebugWrapperSession("sess", "6064")
    with pytest.raises(ValueError, match="ui_type"):
        tf_debug.LocalCLIDebugHook(ui_type="qt")
