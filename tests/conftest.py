import pytest

from tests.support.processes import Lab


@pytest.fixture
def lab():
    """Starts servers, consoles and jobs, and ends them after the test."""
    lab = Lab()
    yield lab
    lab.close()
