"""`stepgate web` as a process, and its page in Chromium."""

import os
import re
import shutil
from contextlib import contextmanager

import numpy as np

from tests.support.processes import DEADLINE, STEPGATE, Process, eventually

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


class View(Process):
    def __init__(self, target, *arguments, **popen):
        super().__init__([STEPGATE, "web", target, *arguments], **popen)
        eventually(lambda: "\n" in self.stdout or self.popen.poll() is not None)
        found = re.search(r"http://127\.0\.0\.1:(\d+)/(\S+)/", self.stdout)
        assert found, self.stdout + self.stderr
        self.url, self.port, self.token = found[0], int(found[1]), found[2]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    found = (shutil.which(name) for name in ("chromium", "chromium-browser", "google-chrome"))
    program = os.environ.get("CHROMIUM") or next(filter(None, found), None)
    assert program, "Install Chromium (apt-get install chromium), or set CHROMIUM to its path."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


class Tab:
    """An open page. It notes script errors, dialogs and requests that leave the view."""

    def __init__(self, browser, view, port=None):
        """`port` is one that is forwarded to the view's."""
        self.page = browser.new_page(viewport={"width": 1440, "height": 900})
        self.page.set_default_timeout(DEADLINE * 1000)
        self.view, self.faults = view, []
        origin = f"http://127.0.0.1:{port or view.port}/"
        own = (origin, "data:", "blob:")
        self.page.on("pageerror", lambda error: self.faults.append(error))
        self.page.on("dialog", lambda dialog: self.faults.append(dialog))
        self.page.on("request", lambda it: it.url.startswith(own) or self.faults.append(it))
        self.page.goto(f"{origin}{view.token}/")

    def see(self, selector, text=None):
        found = self.page.locator(selector, has_text=text).first
        found.wait_for()
        return found

    def press(self, name):
        self.page.get_by_role("button", name=name).click()

    def enter(self, text, box="Command"):
        self.page.get_by_label(box, exact=True).fill(text)
        self.page.get_by_label(box, exact=True).press("Enter")

    def choose(self, box, text):
        self.page.locator(".choice", has=self.page.get_by_label(box, exact=True)).click()
        self.page.get_by_role("option", name=text).click()

    def close(self):
        self.page.close()
        assert not self.faults and "Traceback" not in self.view.stderr

    def cells(self):
        """The heat map's cells, as their tooltips name them."""
        return [cell["name"] for layer in self.series(".heat") for cell in layer["data"]]

    def series(self, selector):
        """What a chart is drawing."""
        read = "e => getElement(e)?.chart?.getOption()?.series"
        return eventually(lambda: self.see(selector).evaluate(read))


def zero_at(bad_rank, bad_step):
    """A toy job's batches, of which one holds a 0 for its log."""
    return lambda *at: np.array([2.0 + at[0] % 5, 0.0 if at == (bad_rank, bad_step) else 3.0])
