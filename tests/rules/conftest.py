import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest

from stepgate.agent import progress
from stepgate_common.transport.address import Address
from stepgate_server.core import worker
from stepgate_server.rules.checks import breakdown
from stepgate_server.rules.stalls import stacks, timing, tracking
from stepgate_server.server import DebugServer, ServerSettings
from tests.rules.scene import Scene
from tests.support.processes import Console


@pytest.fixture
def scene(monkeypatch):
    """Makes a job of plain core objects, whose clock the test moves."""
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    for module in (breakdown, progress, stacks, timing, tracking, worker):
        monkeypatch.setattr(module, "time", clock)
    with closing(asyncio.new_event_loop()) as loop:
        yield lambda size, **options: Scene(loop, clock, size, **options)


@pytest.fixture
def address():
    with DebugServer(ServerSettings(listen=Address("127.0.0.1", 0), hang_seconds=1)) as server:
        yield str(server.address)


@pytest.fixture
def console(address):
    with Console(address) as console:
        yield console
