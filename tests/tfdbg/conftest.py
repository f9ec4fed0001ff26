import pytest

from stepgate_server.services import event_listener
from stepgate_server.tfdbg import roster
from tests.server.conftest import address, console
from tests.tfdbg.fake import FakeWorker

__all__ = ["address", "console"]


@pytest.fixture(autouse=True)
def no_process_lookup(monkeypatch):
    """It is slow, and a server finds nothing for workers that are threads of its own process."""
    for module in (roster, event_listener):
        monkeypatch.setattr(module, "process_at", lambda peer: None)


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
