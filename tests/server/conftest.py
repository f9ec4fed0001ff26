import pytest

from stepgate_common.transport.address import Address
from stepgate_server.server import DebugServer, ServerSettings
from tests.support.processes import Console
from tests.support.toy import ToyJob


@pytest.fixture
def address():
    with DebugServer(ServerSettings(listen=Address("127.0.0.1", 0))) as server:
        yield str(server.address)


@pytest.fixture
def console(address):
    with Console(address) as console:
        yield console


@pytest.fixture
def toy(address, console, lab):
    """Starts a toy job, and waits until it is held before its first run."""

    def start(**options):
        job = lab.own(ToyJob(address, **options))
        assert console("wait")["stop"]["reason"] == "start"
        return job

    return start
