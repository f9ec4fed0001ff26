"""The page in Chromium says what is true now, whatever has changed behind it."""

import signal

import numpy as np
import pytest

from tests.script.conftest import command
from tests.support.processes import STEPGATE, Lab, eventually
from tests.support.toy import ToyJob
from tests.web.view import Tab, View, zero_at

pytestmark = pytest.mark.browser
CUBE = np.arange(120.0).reshape(4, 5, 6)


@pytest.fixture(scope="module")
def shared(browser):
    """One server and one page, which turns to each new job as the last has ended."""
    lab = Lab()
    server = lab.server()
    tab = Tab(browser, lab.own(View(server.address)))
    yield server, tab
    try:
        tab.close()
    finally:
        lab.close()


@pytest.fixture
def tab(shared):
    return shared[1]


@pytest.fixture
def start(lab, shared, request):
    """Starts a toy job, and returns another console than the page's, at the job's first stop."""
    server, tab = shared
    names = (f"{number}{request.node.name[4:24]}" for number in range(10))
    jobs = []

    def end():
        if jobs:
            jobs.pop().end()
            tab.see(".position .state", "ended")

    def start(**options):
        end()
        jobs.append(ToyJob(server.address, name=(name := next(names)), **options))
        console = lab.console(server)
        tab.see("header .choice", name)
        console("wait")
        tab.see(".position .state", "held")
        return console

    yield start
    end()


def test_a_curve_is_never_shown_under_anothers_name(start, tab):
    console = start(batch=lambda rank, step: np.array([np.nan, 1]))
    console("detach")
    tab.see(".curves .legend .bad", "NaN")
    console("pause")
    tab.see(".position .state", "held")
    tab.choose("Curve", "step_time")
    eventually(lambda: tab.series(".curves .fill")[0]["data"][-1][1])
    tab.choose("Curve", "loss")
    tab.see(".curves .legend .bad", "NaN")
    line, dots, _ = tab.series(".curves .fill")
    assert {value for _, value in line["data"]} == {None} and dots["data"]

    console("watch x")
    console("step 2")
    tab.choose("Curve", "x:0")
    start()("step 3")
    tab.see(".curves .instead", "This is loss: there is no curve of x:0.")
    tab.see(".curves .choice", "loss")
    tab.choose("Curve", "step_time")
    tab.choose("Curve", "loss")
    tab.page.locator(".curves .instead").wait_for(state="detached")


def test_another_consoles_change_is_drawn(start, tab):
    console = start()
    console("step")
    tab.see(".position", "step 1 ")
    tab.see(".op[data-pick=w]").click()
    tab.see(".subject", "w:0")
    console("set w = [41, 43]")
    tab.see(".tensor .summary", "41 to 43")
    tab.see(".op[data-pick=w]", "41 to 43")
    eventually(lambda: tab.cells() == ["[0] = 41", "[1] = 43"])


def test_a_findings_tab_leads_the_source_and_is_forgotten_with_its_job(start, tab):
    def two_faults():
        console = start(batch=lambda _, step: np.array([{2: 0.0, 4: np.nan}.get(step, 2.0), 3]))
        console("continue")
        tab.see(".banner .finding", "step 2")
        console("skip")
        console("continue")
        tab.see(".banner .chip.chosen", "step 4")
        return console

    two_faults()
    tab.see(".line.guilty[data-pick='1']")
    tab.see(".banner .chip", "step 2").click()
    tab.see(".banner .finding", "step 2")
    tab.see(".line.guilty[data-pick='3']")
    two_faults()
    tab.see(".line.guilty[data-pick='1']")


def test_breakpoints_and_watches_are_drawn_while_the_job_runs(start, tab):
    console = start()
    console("step")
    tab.see(".line[data-pick='3'][title*='layer/log:0 =']")
    console("continue -b")
    tab.see(".source.stale")
    console("watch x")
    console("break toy.py:3 if step < 0")
    tab.see(".line.armed[data-pick='3']").click()
    tab.page.locator(".line.armed").wait_for(state="detached")
    tab.see(".source .chip", "watch x").click()
    tab.page.locator(".source .chip").wait_for(state="detached")
    assert console("focus")["stop"]["state"] == "running"


def test_cells_bear_their_numbers_and_the_tensors_own_indices(start, tab):
    start(extra={"cube": CUBE})("step")
    tab.see(".position", "step 1 ")
    tab.see(".op", "cube").click()
    eventually(lambda: "[3, 4, 5] = 119" in tab.cells())
    assert not tab.series(".heat")[0]["label"]["show"]
    tab.enter("[2, 3:, ::-5]", box="Slice")
    named = ["[2, 3, 5] = 83", "[2, 3, 0] = 78", "[2, 4, 5] = 89", "[2, 4, 0] = 84"]
    eventually(lambda: tab.cells() == named)
    tab.see(".subject", "cube:0[2, 3:, ::-5]")
    finite = tab.series(".heat")[0]
    assert finite["label"]["show"] and finite["data"][0]["label"]["formatter"] == "83"
    tab.enter("[[3, 1], 0, 0]", box="Slice")
    eventually(lambda: tab.cells() == ["[0] of the slice = 90", "[1] of the slice = 30"])


def test_a_reload_keeps_the_rank_the_curve_and_the_tensor(start, tab):
    start(ranks=3, batch=zero_at(2, 3), extra={"a&b=c": CUBE})("continue")
    tab.see(".where", "rank 2 ")
    tab.see(".ranks tr[data-pick='1']").click()
    tab.see(".where", "rank 1 ")
    tab.choose("Curve", "step_time")
    tab.see(".op", "a&b=c").click()
    tab.see(".subject", "a&b=c")
    tab.enter("1", box="Slice")
    tab.see(".summary", "[5, 6]")
    tab.page.wait_for_url(lambda url: "slice=" in url)

    tab.page.reload()
    tab.see(".subject", "a&b=c:0[1]")
    tab.see(".where", "rank 1 ")
    tab.see(".curves .choice", "step_time")
    tab.choose("Curve", "loss")


def test_commands_typed_quickly_run_one_by_one(start, tab):
    start()
    tab.page.get_by_label("Command").focus()
    tab.page.keyboard.type("step 200\nstep 3\neval 6 * 7\nunfinished")
    tab.see(".position", "step 203 ")
    tab.see(".entry", "eval 6 * 7")
    assert tab.page.locator(".typed").all_inner_texts()[-3:] == ["step 200", "step 3", "eval 6 * 7"]
    assert tab.page.get_by_label("Command").input_value() == "unfinished"
    tab.page.get_by_label("Command").press("ArrowUp")
    eventually(lambda: tab.page.get_by_label("Command").input_value() == "eval 6 * 7")


def test_a_laptops_screen_in_the_dark(start, tab):
    start(ranks=2, batch=zero_at(1, 3))("continue")
    tab.see(".tensor .legend", "-Inf")
    tab.page.set_viewport_size({"width": 1280, "height": 620})
    reason = tab.see(".reason", "the weights are intact").bounding_box()
    assert reason["x"] + reason["width"] <= tab.see(".buttons").bounding_box()["x"]
    for chart in (".heat", ".curves .fill"):
        assert tab.see(chart).bounding_box()["height"] >= 140
    prompt = tab.see(".prompt").bounding_box()
    assert prompt["y"] + prompt["height"] <= 620

    def lightness(selector, style):
        color = tab.see(selector).evaluate(f"e => getComputedStyle(e).{style}")
        return np.mean([float(part) for part in color.removeprefix("rgb(")[:-1].split(",")])

    assert lightness(".card", "backgroundColor") > 200 > 60 > lightness(".where", "color")
    tab.page.emulate_media(color_scheme="dark")
    assert lightness(".card", "backgroundColor") < 60 < 200 < lightness(".where", "color")


def test_a_server_and_then_the_view_are_ended_and_started_again(lab, open_tab):
    server = lab.server()
    lab.own(ToyJob(server.address))
    tab = open_tab(server.address)
    tab.see(".position .state", "held")
    tab.enter("step 247")
    tab.see(".position", "step 247 ")
    server.popen.kill()
    tab.see(".position .state", "offline")
    server = lab.server(listen=server.address)
    tab.see(".curves .empty", "The job is at step 247, but this server has seen none")

    tab.see(".ranks .aside", "1 held")
    server.popen.terminate()
    tab.see(".position .state", "offline")
    tab.see(".ranks .empty", "does not answer")
    assert "held" not in tab.page.inner_text("body")

    tab.view.popen.send_signal(signal.SIGTERM)
    tab.see(".cut-off .state", "disconnected")
    tab.see(".cut-off .notice", "the token changes")
    assert not tab.page.locator(".position .state").is_visible()
    tab.view.wait()
    lab.own(View(lab.server().address, "--port", tab.view.port))
    tab.see("body > pre", "The token changes each time")


def test_a_recording_shows_each_stops_own_loss(lab, open_tab, tmp_path):
    server = lab.server("--dir", tmp_path)
    job, console, losses = lab.own(ToyJob(server.address, steps=40)), lab.console(server), {}
    console("wait")
    for step in (5, 10):
        console("step 5")
        losses[step] = console("workers")["workers"][0]["loss"]
        eventually(lambda: not console("jobs")["jobs"][0]["saving"])
    console("continue")
    job.finish()
    server.popen.terminate()
    server.wait()

    tab = open_tab(tmp_path)
    for step, loss in losses.items():
        tab.choose("Stop", f"step {step}")
        tab.see(".where", f"step {step} ")
        tab.see(".ranks td", f"{loss:.4g}")


def test_a_recorded_hang_shows_its_lines_and_stacks(lab, open_tab, tmp_path):
    options = "--hang-after", 1, "--dir", tmp_path
    assert lab.start(STEPGATE, "check", *options, "--", *command("hangs", ranks=2)).wait() == 1
    tab = open_tab(tmp_path)
    tab.see(".reason", "the job hung, and ranks 0-1 were then ended")
    tab.see(".line.guilty", "threading.Event().wait()")
    assert "on rank 0" in tab.see(".line", "loss.backward()").inner_text()
    tab.see(".frames .kept", "Stack of rank 1")
    tab.see(".frames .kept .call", "main")
