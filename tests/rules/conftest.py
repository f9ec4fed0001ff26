import asyncio
from types import SimpleNamespace

import pytest

from stepgate_common.transport.address import Address
from stepgate_server.rules import breakdown, patience, sightings, stalls
from stepgate_server.server import DebugServer, Settings
from tests.rules.scene import Scene
from tests.support.processes import Console


@pytest.fixture
def scene(monkeypatch):
    """Makes a job of plain core objects, whose clock the test moves."""
    with asyncio.Runner() as runner:

        def make(size, **options):
            made = Scene(runner, size, **options)
            for module in (breakdown, patience, sightings, stalls):
                monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: made.now))
            return made

        yield make


@pytest.fixture
def address():
    with DebugServer(Settings(listen=Address("127.0.0.1", 0), hang_seconds=1)) as server:
        yield str(server.address)


@pytest.fixture
def console(address):
    with Console(address) as console:
        yield console
