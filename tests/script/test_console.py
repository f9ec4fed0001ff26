"""Frames, values and lines of a real script, from a console."""

import json

import pytest

from stepgate.agent.script.statements import refuse_unless_allowed
from stepgate_client import CommandError
from stepgate_common.errors import StepgateError
from stepgate_common.transport.address import parse_address
from tests.client.programs import Terminal
from tests.script.conftest import at, command, endings
from tests.support.processes import BIN, eventually


def value(console, expression):
    return console(f"p {expression}")["value"][0]["detail"]


def test_one_rank_stops_on_a_plain_line_in_a_terminal_and_training_is_unchanged(alone):
    with Terminal(str(BIN / "stepgate"), "run", "--", *command(ranks=2)) as terminal:
        terminal.enter(f"break train.py:{at('plain')} if rank == 1 and step == 2")
        terminal.enter("continue")
        terminal.shows(rf"Held  rank 1 .* step 2 .* train.py:{at('plain')}")
        terminal.enter("p cfg")
        terminal.shows(r"\['layers'\]  2")
        terminal.enter('p batch["x"][1, :2]')
        terminal.shows(r"\[1.4, 1.5\]")
        terminal.enter("next")
        terminal.shows(rf"Held  rank 1 .* train.py:{at('long')}")
        terminal.enter("py f'{scale:.2f} on {dist.get_rank()}'")
        terminal.shows("'2.00 on 1'")
        terminal.enter("continue")

        assert terminal.exit_status() == 0
        assert endings(terminal.text) == alone(2)


def test_lines_frames_and_values(held, alone):
    job, console = held()
    assert [row["function"] for row in console("bt")["stacks"][1:]] == [
        "loss_of",
        "main",
        "<module>",
    ]

    console(f"break train.py:{at('helper')}")
    stop = console("continue")["stop"]
    assert (stop["step"], stop["line"], stop["op"]) == (1, at("helper"), None)
    assert [row["name"] for row in console("locals")["locals"]] == ["step"]
    assert console("up")["frame"]["line"] == at("plain")
    assert value(console, "cfg.extra['depth']['layers'] + cfg.schedule.warmup[-1]") == "4"
    assert [row["line"] for row in console("ps")["source"]["lines"] if row["marked"]] == [
        at("plain")
    ]
    assert console("pt batch['y'][:2]")["tensor"]["values"] == [[1.0], [1.0]]
    assert console("p net.first.weight")["tensor"]["shape"] == [8, 4]
    assert sum(console('hist batch["x"]')["histogram"]["counts"]) == 12
    assert console("eval sum(`batch['y']`) + 1")["tensor"]["values"] == 4
    assert console.complete("p cfg.sch") == ["p cfg.schedule"]
    with pytest.raises(CommandError, match="is a property"):
        console("p cfg.counted")
    with pytest.raises(CommandError, match="Did you mean cfg"):
        console("p cgf")
    with pytest.raises(CommandError, match="STEPGATE_ALLOW_PYTHON=1"):
        console("py cfg.counted")

    console("down")
    console("delete")
    stop = console("finish")["stop"]
    assert (stop["line"], stop["detail"]) == (at("long"), "scale_at returned 1.0")
    assert console("next")["stop"]["line"] == at("loss")
    assert console("step")["stop"]["step"] == 2
    assert console("p first.weight")["tensor"]["shape"] == [8, 4]
    console("continue")
    assert endings(job.finish()) == alone() and "untraced" in job.stdout


def test_a_line_stops_after_its_ops_or_else_before_it(held, alone):
    job, console = held()
    with pytest.raises(CommandError, match=r"has no code.*nearest"):
        console(f"break train.py:{at('helper') + 2}")
    with pytest.raises(CommandError, match="loaded no file"):
        console("break trian.py:3")
    console(f"break train.py:{at('hidden')}")
    console(f"break train.py:{at('inner')}")

    stops = [console("continue")["stop"] for _ in range(3)]

    assert [(stop["op"], stop["line"]) for stop in stops] == [
        ("first/linear", at("hidden")),
        ("relu", at("hidden")),
        (None, at("inner")),
    ]
    assert console("p hidden")["tensor"]["values"] == console("pt relu")["tensor"]["values"]
    console("delete")
    console(f"break train.py:{at('hidden')} --before")
    stop = console("continue")["stop"]
    assert (stop["step"], stop["op"], stop["line"]) == (1, None, at("hidden"))
    assert "relu" not in [row["name"] for row in console("lt")["tensors"]]
    console("delete")
    console(f"break train.py:{at('backward')} if loss.item() > nonsense")
    assert "nonsense is not defined" in console("continue")["stop"]["detail"]
    assert console("pt loss")["tensor"]["values"] == console("p loss")["tensor"]["values"]
    console("detach")
    assert endings(job.finish()) == alone()


def test_python_runs_in_the_frame_and_is_no_part_of_training(held, alone):
    job, console = held("asks", STEPGATE_ALLOW_PYTHON=1)
    stop = console("continue")["stop"]
    assert (stop["line"], stop["detail"]) == (at("asks"), "the script's breakpoint")

    assert console("py [model(batch['x']).shape[i] for i in range(2)]")["output"] == "[3, 1]"
    console("""py label = "it's".upper()""")
    with pytest.raises(CommandError, match=r"(?s)before.*SystemExit"):
        console("py print('before'); sys.exit(1)")

    assert console("next")["stop"]["run"] == stop["run"]
    assert value(console, "label") == '"IT\'S"'
    console("continue")
    assert endings(job.finish()) == alone()


def test_what_run_grants_ends_with_its_server(lab, monkeypatch):
    server = lab.server()
    monkeypatch.setenv("STEPGATE_ALLOW_PYTHON", f"own:{server.address}")
    refuse_unless_allowed(parse_address(server.address))
    lab.close()
    monkeypatch.setenv("STEPGATE_TOKEN", "x" * 40)

    with pytest.raises(StepgateError, match="does not run Python"):
        refuse_unless_allowed(parse_address(server.address))


def test_a_server_with_no_token_runs_no_python(held):
    _, console = held(options=["--insecure"], STEPGATE_ALLOW_PYTHON=1)

    with pytest.raises(CommandError, match="without --insecure"):
        console("py 1")


def test_pythons_own_breakpoint_stops_before_anything_has_run(held, alone):
    job, console = held("early")

    stop = console("wait")["stop"]

    assert (stop["line"], value(console, "cfg.schedule.rate")) == (at("early"), "0.1")
    assert "before run 1" in stop["where"] and not console("lt")["tensors"]
    assert console("step 2")["stop"]["step"] == 2
    console("continue")
    assert endings(job.finish()) == alone()


def test_a_breakpoint_holds_no_job_that_nobody_watches(lab, alone):
    check = lab.start("stepgate", "check", "--", *command("asks"))

    assert endings(check.finish()) == alone() and "was passed" in check.stderr


def test_ranks_are_grouped_by_value_and_a_hung_one_answers(held):
    _, console = held("hangs", ranks=2, options=["--hang-after", "2"])
    console(f"break train.py:{at('long')} --rank 1")
    assert console("continue")["stop"]["rank"] == 1
    console("delete")

    assert console("continue")["stop"]["reason"] == "hang"

    console("focus 1")
    assert console("bt")["stacks"][1]["line"] == at("hangs")
    assert [row["ranks"] for row in console("p --all step")["values"]] == [[0, 1]]
    rows = console("p batch['x'][0, 0] --all")["values"]
    assert [(row["ranks"], row["detail"]) for row in rows] == [
        ([0], "float32[] 0"),
        ([1], "float32[] 1"),
    ]


def test_lines_work_around_compiled_code(held, alone):
    job, console = held("compiled")
    console(f"break train.py:{at('backward')} if step == 1")

    assert console("continue")["stop"]["line"] == at("backward")
    assert console("next")["stop"]["line"] == at("backward") + 1

    console("continue")
    assert endings(job.finish()) == alone()


def test_an_error_shows_its_frames(held):
    _, console = held("fails")

    assert console("continue")["stop"]["reason"] == "error"

    assert console("bt")["stacks"][1]["line"] == at("raises")
    assert value(console, "password") == "'hunter2'"
    assert console("p predicted")["tensor"]["shape"] == [3, 1]


def test_the_numbers_and_tensors_of_an_error_outlive_the_job_and_its_strings_do_not(lab, tmp_path):
    report, folder = tmp_path / "report.json", tmp_path / "recording"
    options = "--report", report, "--dir", folder
    assert lab.start("stepgate", "check", *options, "--", *command("fails")).wait() == 1

    inner, outer, _ = json.loads(report.read_text())["findings"][0]["frames"]
    kept = {each["name"]: each["value"] for each in inner["variables"]}
    assert (inner["line"], outer["line"]) == (at("raises"), at("loss"))
    assert kept.keys() == {"step", "predicted", "batch['x']", "batch['y']"}
    assert (kept["step"], kept["batch['y']"]) == ("2", "float32[3, 1] all 1")
    lines = "-c", "up", "-c", "locals", "-c", "p scale"
    shown = lab.start("stepgate", "open", folder, *lines).finish()
    assert "scale  2.0" in shown and "hunter2" not in report.read_text() + shown


def test_a_line_can_be_set_while_the_job_runs(lab):
    server = lab.server("--no-hold")
    script = "examples/linear.py"
    job = lab.python(script, "--steps", "100000000", "--debugger", server.address)
    console = lab.console(server)
    eventually(lambda: console("jobs")["jobs"])
    with open(script) as file:
        line = next(n for n, text in enumerate(file, 1) if ".run(" in text and "train" in text)

    console(f"break linear.py:{line}")

    stop = console("wait")["stop"]
    assert (stop["line"], stop["op"], job.popen.poll()) == (line, None, None)
