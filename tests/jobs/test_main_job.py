"""Graph workers under mpiexec, a server and a console, each a real process."""

import random
import socket
import threading

import numpy as np
import pytest

from tests.support.fixtures import FIXTURES, line_of
from tests.support.processes import eventually

MLP, MATMUL = FIXTURES / "parallel_mlp.py", FIXTURES / "bad_matmul.py"


@pytest.fixture
def server(lab):
    return lab.server()


@pytest.fixture
def console(lab, server):
    return lab.console(server)


def states(console):
    return {(row["state"], row["step"]) for row in console("workers")["workers"]}


@pytest.mark.parametrize(
    ("value", "phase", "op", "label"),
    [("1e6", "forward", "loss/Log", "log"), ("nan", "input", "x", "input")],
)
def test_a_bad_row_on_one_rank_is_named_and_not_the_infected(
    lab, server, console, value, phase, op, label
):
    job = lab.python(MLP, "--debugger", server.address, "--bad", 2, 11, value, ranks=4)
    assert console("wait")["stop"]["workers"] == {"held": 4}

    result = console("run -f has_inf_or_nan")

    (finding,) = result["findings"]
    assert (finding["rank"], finding["step"], finding["phase"]) == (2, 11, phase)
    assert (finding["op"], finding["file"], finding["line"]) == (op, str(MLP), line_of(MLP, label))
    assert finding["inputs"] and len(str(result).splitlines()) <= 25
    assert states(console) == {("held", 11)}
    assert all(np.isfinite(console.tensor("w1", rank=rank)).all() for rank in range(4))
    assert console("step")["stop"]["step"] == 12
    console("detach")
    assert job.finish().count("weights") == 4


def test_a_pause_at_100_random_moments_always_ends_with_every_rank_at_one_step(
    lab, server, console
):
    job = lab.python(MLP, "--debugger", server.address, "--steps", 10**9, ranks=4)
    console("wait")
    rng, steps = random.Random(0), []
    for _ in range(100):
        console("continue -b")
        threading.Event().wait(rng.random() / 100)  # The random moment itself.
        steps.append(console("pause")["stop"]["step"])
        assert states(console) == {("held", steps[-1])}
    assert steps == sorted(steps) and steps[-1] > 0
    assert console("abort")["stop"]["reason"] == "aborted"
    assert job.wait() != 0


def test_stops_and_replays_leave_the_weights_bit_for_bit_the_same(lab, server, console):
    alone = lab.python(MLP, ranks=2).finish()
    job = lab.python(MLP, "--debugger", server.address, ranks=2)
    session = (
        "wait; run; step 3; lt --all; why loss; lp; stepi 4; lt; pt w1; until loss/Log; ps; "
        "watch *; step 2; break loss/* if max > -1; continue; lt -f has_inf_or_nan; continue; "
        "delete; run -t 3; eval sum(`w2:0`); continue"
    )
    for line in session.split("; "):
        console(line)
    assert job.finish() == alone


def test_an_op_error_stops_at_the_op_and_then_reaches_the_script_unchanged(lab, server, console):
    alone = lab.python(MATMUL).finish()
    assert alone.startswith("InvalidArgumentError product Matrix size-incompatible")
    job = lab.python(MATMUL, server.address)
    console("wait")

    result = console("continue")

    stop, (finding,) = result["stop"], result["findings"]
    assert (stop["reason"], stop["op"]) == ("error", "product")
    assert stop["line"] == line_of(MATMUL, "matmul")
    assert [each["shape"] for each in finding["inputs"]] == [[10, 2], [3, 3]]
    assert console("continue")["stop"]["reason"] == "finished"
    assert job.finish() == alone


def test_with_no_server_there_is_one_warning_and_the_job_trains(lab):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        job = lab.python(MLP, "--debugger", f"127.0.0.1:{unused.getsockname()[1]}")
        assert job.finish() == lab.python(MLP).finish()
    (warning,) = job.stderr.splitlines()
    assert "no debug server answers" in warning


def test_a_malformed_address_fails_at_once_and_shows_the_valid_forms(lab):
    job = lab.python(MLP, "--debugger", "http://host:port")
    assert job.wait() != 0
    assert "grpc://HOST:PORT" in job.stderr and "weights" not in job.stdout


def test_a_second_server_on_a_used_port_fails_and_names_the_port(lab, server):
    second = lab.start("stepgate", "serve", "--listen", server.address)
    assert second.wait() != 0
    assert server.address.rpartition(":")[2] in second.stderr and "Traceback" not in second.stderr


def test_threads_that_share_a_wrapper_are_held_together_and_get_their_own_results(
    lab, server, console
):
    job = lab.python(FIXTURES / "threads.py", server.address)
    console("wait")
    assert console("step 20")["stop"]["step"] == 20
    console("break doubled if max > 5")
    assert console("continue")["stop"]["op"] == "doubled"
    assert (console.tensor("x"), console.tensor("doubled")) == (3, 6)
    console("delete")
    assert console("continue")["stop"]["step"] == 200
    assert job.finish() == "[{0.0}, {2.0}, {4.0}, {6.0}] 200\n"


def test_a_hold_counts_for_no_threads_timeout_and_a_later_wait_does(lab, server, console):
    job = lab.python(FIXTURES / "timed_queue.py", server.address)
    console("wait")
    eventually(lambda: "late" in job.stdout)
    console("detach")
    assert job.finish().splitlines() == ["late", "losses 4.0 1.0", "timed out"]
    assert "DeadlineExceeded" not in job.stderr
