"""The page in Chromium, used as a person would."""

import signal
import sys

import numpy as np
import pytest

from tests.script.conftest import command
from tests.support.processes import BIN, ROOT, STEPGATE, eventually
from tests.support.toy import ToyJob
from tests.web.view import zero_at

pytestmark = pytest.mark.browser
MARKUP = "<img src=x onerror=alert(1)>"


def test_the_demos_bug_hunt(lab, open_tab, tmp_path):
    server = lab.server()
    tab = open_tab(server.address, cwd=tmp_path)
    tab.see(".notice", "Waiting for a job")
    job = lab.python(ROOT / "examples" / "digits.py", "--debugger", server.address, ranks=4)
    tab.see(".ranks .aside", "4 held")

    tab.see(".line", "tf.nn.relu").click()
    tab.see(".line.armed", "tf.nn.relu")
    tab.press("Continue")
    tab.see(".position", "breakpoint 1")
    tab.see(".line.armed").click()
    tab.see(".entry", "Deleted 1")
    tab.press("Step")
    tab.see(".position", "step 1 ")
    tab.see(".op", "Softmax").click()
    tab.see(".subject", "Softmax:0")
    tab.press("Watch")
    tab.see(".chip", "watch Softmax:0")

    tab.press("Continue")
    tab.see(".banner .finding", "rank 2 · step 37 · forward · loss/Log:0")
    tab.see(".ranks tr.bad", "at loss/Log")
    tab.see(".line.guilty", "tf.log(probabilities)")
    tab.see(".op.origin", "loss/Log")
    lit = ["loss/Log", "loss/mul", "loss/Sum", "loss/Mean", "loss/Neg"]
    assert tab.page.locator(".op.lit .name").all_inner_texts() == lit
    tab.see(".tensor .legend", "9 -Inf")
    eventually(lambda: [len(layer["data"]) for layer in tab.series(".heat")] == [71, 0, 0, 9])
    assert {cell["value"][1] for cell in tab.series(".heat")[3]["data"]} == {3}
    *ranks, bad, marks = tab.series(".curves .fill")
    assert bad["data"] == [[37, 1]]
    assert [line["name"] for line in ranks] == [f"rank {rank}" for rank in range(4)]
    assert {0, 1, 37} <= {mark["xAxis"] for mark in marks["markLine"]["data"]}
    tab.choose("Curve", "Softmax:0")
    eventually(lambda: tab.series(".curves .fill")[0]["data"][0] == [1, pytest.approx(0.1)])

    tab.see(".op.scope", "loss/").click()
    tab.see(".op.scope.origin", "loss/")
    tab.see(".op", "images").click()
    tab.see(".summary", "float32[8, 64] 0 to 255")
    tab.enter("[oops", box="Slice")
    tab.see(".tensor p.bad")
    tab.enter(":3", box="Slice")
    tab.see(".summary", "float32[3, 64] 0 to 1,")

    for line, name in [("save a.step", "a.step"), (f"why > {tmp_path}/why.txt", "why.txt")]:
        with tab.page.expect_download() as download:
            tab.enter(line)
        assert download.value.suggested_filename == name
    assert "Log made 9 -Inf" in download.value.path().read_text()
    assert not list(tmp_path.iterdir())

    tab.press("Skip")
    tab.see(".typed", "skip")
    tab.press("Continue")
    tab.see(".state", "ended")
    tab.see(".graph .empty", "The job has ended")
    assert "step 50: loss 0." in job.finish()


def test_many_ranks_odd_names_and_a_server_that_goes_away(lab, open_tab):
    server = lab.server()
    tab = open_tab(server.address)
    odd = f"it's {MARKUP}"
    extra = {odd: np.arange(4.0)}
    lab.own(ToyJob(server.address, ranks=24, batch=zero_at(17, 3), extra=extra, name=MARKUP))
    tab.see(".ranks .aside", "24 held")
    tab.press("Continue")
    tab.see(".squares .culprit.chosen", "17")
    assert tab.page.locator(".squares i").count() == 24
    tab.see(".curves .legend", "median")
    tab.see(".squares i", "5").click()
    tab.see(".where", "rank 5 ")

    tab.see(".op", odd).click()
    tab.see(".subject", odd)
    tab.see(".summary", "float64[4] 0 to 3")
    tab.see(".heat").hover()
    tab.see(".heat div", "] = ")
    tab.page.get_by_label("Command").fill("work")
    tab.page.get_by_label("Command").press("Tab")
    eventually(lambda: tab.page.get_by_label("Command").input_value().strip() == "workers")
    tab.enter("lt")
    tab.see(".entry td", odd)
    tab.see("header .choice", "img")
    assert tab.page.locator("img").count() == 0

    tab.press("Skip")
    tab.see(".typed", "skip")
    tab.press("Continue")
    tab.see(".state", "running")
    tab.press("Pause")
    tab.see(".state", "held")

    server.popen.kill()
    tab.see(".notice.trouble", "No Stepgate server answers")
    assert tab.page.get_by_role("button", name="Step").is_disabled()
    lab.server(listen=server.address)
    tab.see(".ranks .aside", "24 ")
    tab.page.locator(".notice.trouble").wait_for(state="detached")
    tab.view.popen.send_signal(signal.SIGINT)
    assert tab.view.wait() == 0


def test_a_recording_of_a_pytorch_job(lab, open_tab, tmp_path):
    torchrun = [sys.executable, BIN / "torchrun", "--standalone", "--nproc-per-node", 2]
    script = ROOT / "examples" / "torch_ddp.py"
    assert lab.start(STEPGATE, "check", "--dir", tmp_path, "--", *torchrun, script).wait() == 1
    tab = open_tab(tmp_path)
    tab.see(".state", "recorded")
    tab.see(".banner .finding", "rank 1 · step 21 · forward · div")
    tab.see(".op.origin", "div")
    tab.see(".op.scope.lit", "hidden/").click()
    tab.see(".op.lit", "hidden/linear")
    tab.see(".line.guilty", "rows / rows.sum")
    tab.see(".tensor .legend", "20 NaN")
    tab.see(".curves .legend", "rank 1")
    tab.see("header .choice", "step 21")
    assert not tab.page.get_by_role("button", name="Continue").is_visible()


# The page reports a zoom 300 ms late, so here after the reset. Its timers fire in order.
ZOOM_THEN_RESET = """e => new Promise(done => {
    getElement(e).chart.dispatchAction({type: 'dataZoom', startValue: 10, endValue: 30});
    document.querySelector('.curves .resets button').click();
    setTimeout(done, 400);
})"""


def test_the_chart_zooms_and_a_click_near_a_peak_shows_its_batch_and_layers(
    lab, open_tab, tmp_path
):
    jobs = ROOT / "tests" / "adapters" / "torch" / "jobs"
    script = [sys.executable, "-B", "-c", "import rows; rows.a_spike()"]
    assert lab.start(STEPGATE, "check", "--dir", tmp_path, "--", *script, cwd=jobs).wait() == 0
    tab = open_tab(tmp_path)
    tab.see(".curves .legend", "at step 60")
    marks = tab.series(".curves .fill")[-1]["markLine"]["data"]
    assert [(mark["xAxis"], mark["label"]["formatter"]) for mark in marks] == [(60, "loss spike")]

    chart = tab.see(".curves .fill")
    place = "(e, step) => getElement(e).chart.convertToPixel({xAxisIndex: 0}, step)"
    chart.click(position={"x": chart.evaluate(place, 60) + 6, "y": 60})
    tab.see(".step-details", "Step 60: 8 rows")
    tab.see(".step-details tr.bad", "97")
    tab.see(".step-details", "head.weight")

    chart.hover(position={"x": chart.evaluate(place, 20), "y": 60})
    for _ in range(12):
        tab.page.mouse.wheel(0, -600)
    tab.see(".curves .resets", "all steps")
    eventually(lambda: "at step 60" not in tab.see(".curves .legend").inner_text())
    chart.evaluate(ZOOM_THEN_RESET)
    chart.click(position={"x": chart.evaluate(place, 20), "y": 60})
    eventually(lambda: "Step 60" not in tab.see(".step-details").inner_text())
    assert "at step 60" in tab.see(".curves .legend").inner_text()

    chart.hover(position={"x": chart.evaluate(place, 20), "y": 60})
    tab.page.mouse.wheel(0, -600)
    tab.see(".curves .resets", "all steps")


def test_frames_variables_and_a_breakpoint_on_a_plain_line(lab, open_tab):
    server = lab.server()
    lab.start(STEPGATE, "run", "--debugger", server.address, "--", *command())
    tab = open_tab(server.address)
    tab.see(".call.chosen", "loss_of")

    tab.see(".line", "halved = step // 2").click()
    tab.see(".line.armed")
    tab.press("Continue")
    tab.see(".call.chosen", "scale_at")
    tab.press("Next")
    tab.see(".variable", "halved")

    tab.see(".call", "main").click()
    tab.see(".line.chosen", "scale = scale_at(step)")
    tab.see(".variable", "cfg").click()
    tab.see(".parts .variable", "schedule").click()
    tab.see(".parts .parts .variable", "0.1")
    tab.see(".variable", "batch").click()
    tab.see(".parts .variable", "['y']").click()
    tab.see(".parts pre", "[[1.]")
