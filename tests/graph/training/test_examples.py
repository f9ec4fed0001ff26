"""The examples in examples/tf1, each under a remote console."""

import pytest

from tests.support.processes import ROOT


@pytest.fixture
def debug(lab):
    """Starts an example, and returns it with a console once it is held."""

    def start(name):
        server = lab.server()
        job = lab.python(ROOT / "examples" / "tf1" / f"{name}.py", server.address)
        console = lab.console(server)
        assert console("wait")["stop"]["step"] == 0
        return job, console

    return start


def finish(job, console):
    assert console("continue")["stop"]["state"] == "ended"
    return job.finish()


def test_a_dense_layer_recovers_its_weights_and_saving_is_no_run(debug):
    job, console = debug("dense_regression")
    assert console("step 40")["stop"]["run"] == 40
    assert console.tensor("dense/bias") == pytest.approx([-5, 5], abs=1e-3)
    assert finish(job, console).splitlines() == [
        "last checkpoint: model.ckpt-49",
        "dense/kernel: [[1.0, -1.0], [3.0, -3.0], [2.0, -2.0]]",
        "dense/bias: [-5.0, 5.0]",
    ]


def test_runs_that_fetch_the_learning_rate_train_nothing(debug):
    job, console = debug("managed_session")
    stop = console("run -t 3")["stop"]
    assert (stop["run"], stop["step"], stop["training"]) == (3, 0, False)
    assert "trains nothing" in str(console("ri"))
    assert finish(job, console).endswith("global step: 0\n")


def test_a_crossed_column_classifier_stops_by_epoch(debug):
    job, console = debug("crossed_columns")
    stop = console("epoch 2")["stop"]
    assert (stop["epoch"], stop["step"]) == (2, 20)
    pace = console("ri")["run"]
    assert (pace["runs_per_step"], pace["steps_per_epoch"]) == (1, 10)
    assert 0 < console.tensor("loss") < 0.69
    assert finish(job, console) == "accuracy: 1.00 after 100 steps\n"


def test_an_estimator_takes_the_hook_as_a_monitor(debug):
    job, console = debug("estimator_monitors")
    assert console("step 5")["stop"]["step"] == 5
    assert console("epoch")["stop"]["step"] == 8
    assert console.tensor("offset") == pytest.approx(1, abs=0.3)
    assert finish(job, console) == "y = 2.00 x + 1.00\n"
