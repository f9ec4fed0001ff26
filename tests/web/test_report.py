"""`stepgate check --report FILE.html`."""

import sys
from html.parser import HTMLParser

from stepgate_client.api.report import Examined, Report
from stepgate_client.render.findings_page import findings_page
from tests.support.processes import STEPGATE

MARKUP = '</style><script>alert(1)</script><img src="x">'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data

    @property
    def stands_alone(self):
        loads = self.tags & {"script", "link", "img"} or self.attributes & {"src", "href"}
        return not loads and "url(" not in self.text and "@import" not in self.text


def test_check_writes_a_page_that_names_the_cause(lab, tmp_path):
    script, report = tmp_path / "train.py", tmp_path / "Report.HTML"
    script.write_text(
        "from stepgate import tf\n"
        "x = tf.placeholder(tf.float32, [2], name='x')\n"
        "loss = tf.reduce_sum(tf.Variable([1.0, 1.0]) * tf.log(x))  # <b>naïve</b>\n"
        "train = tf.train.GradientDescentOptimizer(0.1).minimize(loss)\n"
        "sess = tf.Session()\n"
        "sess.run(tf.global_variables_initializer())\n"
        "sess.run(train, {x: [1.0, 0.0]})\n"
    )
    report.touch(0o644)
    command = ["env", "TOKEN=hush", sys.executable, script, "--api-key=hush", "-phush", "hush"]
    assert lab.start(STEPGATE, "check", "--report", report, "--", *command).wait() == 1
    assert "hush" not in report.read_text() and report.stat().st_mode & 0o777 == 0o600
    page = Page(report.read_text(encoding="utf-8"))
    assert page.stands_alone
    for fact in ("1 finding", "Root cause", "train.py:3", "Log made 1 -Inf", "# <b>naïve</b>"):
        assert fact in page.text


def test_the_jobs_text_stays_text():
    texts = ["kind", "phase", "subject", "file", "source", "message", "evidence", "fix"]
    finding = dict.fromkeys(texts, MARKUP) | {
        "inputs": [{"name": MARKUP, "summary": MARKUP}],
        "path": [MARKUP, MARKUP],
        "consequences": [MARKUP],
        "stacks": [
            {"ranks": [0], "process": MARKUP, "calling": MARKUP}
            | {"frames": [dict.fromkeys(["file", "line", "function", "text"], MARKUP)]}
        ],
    }
    report = Report(MARKUP, Examined(unseen=[MARKUP]), [finding], [finding], programs=[MARKUP])
    page = Page(findings_page(report))
    assert page.stands_alone
    assert page.text.count(MARKUP) == 2 * (len(texts) + 11) + 3


def test_a_clean_job_has_a_page_too():
    text = Page(findings_page(Report("exited with status 0", Examined(1, 2, 30), ignored=4))).text
    assert "No findings, 4 ignored" in text and "30 steps on 2 ranks" in text
    assert "Root cause" not in text


def test_a_job_that_crashed_before_it_attached_is_not_called_clean():
    text = Page(findings_page(Report("exited with status 1", Examined()))).text
    assert "Nothing was examined" in text and "status 1" in text and "No findings" not in text
