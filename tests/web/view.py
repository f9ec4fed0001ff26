"""`stepgate web` as a process, and its page in Chromium."""

import os
import re
import shutil
from contextlib import contextmanager

import numpy as np

from tests.support.processes import STEPGATE, Process, eventually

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


def zero_at(bad_rank, bad_step):
    """A toy job's batches, of which one holds a 0 for its log."""
    return lambda *at: np.array([2.0 + at[0] % 5, 0.0 if at == (bad_rank, bad_step) else 3.0])
