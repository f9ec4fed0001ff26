import pytest

from tests.server.conftest import address, console
from tests.tfdbg.fake import FakeWorker

__all__ = ["address", "console"]


@pytest.fixture
def fake(address, console, lab):
    """Starts a hand-made worker; the first of a test is waited for, held before its first run."""
    started = []

    def start(inputs, path="", **options):
        started.append(lab.own(FakeWorker(address, inputs, path, **options)))
        if len(started) == 1 and options.get("graph", True):
            assert console("wait --timeout 60")["stop"]["reason"] == "start"
        return started[-1]

    return start
