"""The console's commands, on a real graph worker."""

import json
import random

import numpy as np
import pytest

from stepgate_client import CommandError
from stepgate_server.commands.table import COMMANDS
from tests.support.fixtures import FIXTURES, line_of
from tests.support.processes import Lab

GRAPH = FIXTURES / "odd_graph.py"
ODD = ["words", "flags", "nothing", "half", "never"]


def start(lab, *arguments):
    server = lab.server()
    lab.python(GRAPH, server.address, *arguments)
    console = lab.console(server)
    console("wait")
    return console


@pytest.fixture
def console(lab):
    return start(lab)


@pytest.fixture(scope="module")
def held():
    """A job at gate 2 with over 5,000 tensors, for tests that move and change nothing."""
    lab = Lab()
    console = start(lab, 1000)
    console("watch w")
    console("step 2")
    yield console
    lab.close()


def test_the_real_nan_is_found_in_one_command_past_a_deliberate_mask(console):
    result = console("run -f has_inf_or_nan")
    (finding,) = result["findings"]
    assert (finding["op"], finding["line"], finding["step"]) == ("root", line_of(GRAPH, "sqrt"), 3)
    assert "1 of 3 inputs is negative" in str(result)
    assert len(str(result).splitlines()) <= 25 and len(str(console("why")).splitlines()) <= 25
    assert console("why loss")["findings"][0]["op"] == "root"


def test_a_line_breakpoint_fires_when_its_ops_run_however_deep_they_were_made(console):
    console(
        f"break odd_graph.py:{line_of(GRAPH, 'call')} if max <= 1 and min >= 0 and shape == [1,3]"
    )
    stop = console("continue")["stop"]
    assert (stop["op"], stop["line"], stop["step"]) == ("attention", line_of(GRAPH, "softmax"), 0)
    with pytest.raises(CommandError, match=r"made no op.*nearest lines"):
        console("break odd_graph.py:1")
    with pytest.raises(CommandError, match=r"matches no op.*attention"):
        console("break atention")


def test_a_condition_on_change_compares_with_the_step_before(console):
    console("break x if change > 2")
    stop = console("continue")["stop"]
    assert stop["step"] == 2 and "> 2" in stop["detail"]


def test_a_registered_filter_runs_at_the_worker(console):
    stop = console("run -f big")["stop"]
    assert (stop["step"], stop["op"]) == (2, "mul")
    assert console("lt -f big")["tensors"][0]["name"] == "mul:0"
    with pytest.raises(CommandError, match="has_inf_or_nan, big"):
        console("run -f bog")


def test_awkward_tensors_give_no_false_hit(console):
    for name in ODD:
        console(f"break {name} if nan or inf")
        console(f"watch {name}")
    assert console("step 3")["stop"]["reason"] == "move"
    assert {row["name"] for row in console("lt -f has_inf_or_nan")["tensors"]} == {
        "mask:0",
        "add:0",
    }


def test_step_gives_up_on_runs_that_train_nothing_and_says_why(console):
    console("step 3")
    console("continue")
    console("skip")
    assert console("step 5")["stop"]["step"] == 8
    stop = console("step")["stop"]
    assert "100 runs that updated no weight" in stop["detail"] and "trains nothing" in stop["where"]


def test_set_replaces_an_intermediate_tensor_and_the_step_goes_on_with_it(console):
    console("step 3")
    console("until root")
    console("set root = 1")
    assert console("step")["stop"]["reason"] == "move"
    assert np.isfinite(console.tensor("w")).all()


def test_a_saved_stop_reproduces_with_no_job_and_no_server(console, lab, tmp_path):
    console("run -f has_inf_or_nan")
    console(f"save {tmp_path}/nan.step")
    console("abort")
    replay = lab.start("stepgate", "replay", tmp_path / "nan.step")
    replay.wait()
    assert "1 of 3 inputs is negative" in replay.stdout, replay.stderr


@pytest.mark.parametrize("name", ODD)
def test_awkward_tensors_pass_through_every_command(held, name):
    for command in ("pt {} -s -r [0,1]", "ni {} -a -d -t", "li {}", "lo {}", "why {}", "hist {}"):
        assert "\x1b" not in str(held(command.format(name)))
    assert held(f"eval `{name}:0`")["tensor"]["stats"]["nan"] == 0


LOOKS = (
    "lt; lt -n block; lt -s dump_size -r; lt block_7; lo x; lo -r x; li -r loss; ni x -t; ri; ls; "
    "ps; ps -t; ps --cost_type op_time; lp; lp --by_line; why; why loss; plot; plot w -s norm; "
    "hist w; workers; jobs; help; help run; help lp; config; version; breakpoints"
)


@pytest.mark.parametrize("line", LOOKS.split("; "))
def test_no_command_prints_more_than_a_screen_of_5000_tensors(held, line):
    result = held(line)
    assert 0 < len(str(result).splitlines()) <= 40
    json.dumps(result.as_json(), allow_nan=False)


def test_lt_folds_by_scope_and_opens_one(held):
    listing = held("lt")
    assert listing["listing"]["total"] > 5000
    assert [row["name"] for row in listing["tensors"][:2]] == ["x:0", "loss:0"]
    assert {row["name"]: row["count"] for row in listing["tensors"]}["block*"] == 5000
    assert len(held("lt block_7")["tensors"]) == 5
    assert len(held("lt --all")["tensors"]) == listing["listing"]["total"]
    assert held("lt -n block -t Tanh --page 2")["tensors"][0]["name"] == "block_34/Tanh:0"


def test_pt_slices_counts_and_saves(held, tmp_path):
    assert held("pt x[0, 1:]")["tensor"]["values"] == [2, 3]
    assert held("pf X -r [1.5,inf]")["note"].startswith("2 of 3")
    assert held("eval -sum(`x:0`) * 2")["tensor"]["values"] == -12
    held(f"pt x[0] -w {tmp_path}/x.npy")
    assert np.load(tmp_path / "x.npy").tolist() == [1, 2, 3]


def test_why_and_ri_tell_what_was_built_from_what_ran(held):
    assert "unused" in held("why unused")["not_run"]["reason"]
    assert "initializer" in held("why w/Assign")["not_run"]["reason"]
    assert held("why loss")["fed_by"]["variables"] == "w"
    info = held("ri")
    assert (info["run"]["run"], info["run"]["step"], info["run"]["runs_per_step"]) == (3, 2, 1)
    assert "w/Assign" in {row["ran"]: row["such_as"] for row in info["ops"]}["only once"]


def test_completion_offers_commands_flags_filters_and_names(held):
    assert held.complete("ste") == ["step", "stepi"]
    assert held.complete("lt --so") == ["lt --sort_by"]
    assert held.complete("run -f b") == ["run -f big"]
    assert held.complete("pt atte") == ["pt attention:0"]


def test_no_line_however_mangled_fails_inside_the_server(held):
    looking = [c for c in COMMANDS.values() if c.group in ("inspection", "explain", "console")]
    pieces = ["x", "w:0", "-1", "1e999", "9" * 30, "..", "__import__('os')", "x[::0]", "(a+)+$"]
    pieces += ["x.T", "odd_graph.py:0", "set", *"[]`'*(é²\0=\\"]
    rng = random.Random(0)
    for _ in range(500):
        command = rng.choice(looking)
        # Flags that write a file are left out, as is the redirection.
        flags = [
            f for o in command.options if o.value != "FILE" for f in o.spellings if f != "--all"
        ]
        words = rng.choices(pieces + flags * 2, k=rng.randint(0, 4))
        try:
            held(" ".join([command.name, *words]))
        except CommandError as error:
            assert "Stepgate failed" not in str(error) and "could not answer" not in str(error), (
                words
            )
    assert held("wait")["stop"]["step"] == 2
