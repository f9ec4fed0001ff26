from functools import partial

import pytest

from tests.adapters.jax.conftest import WatchedJob, pytest_ignore_collect, shared_server

__all__ = ["pytest_ignore_collect", "shared_server"]


@pytest.fixture
def start(lab, shared_server):
    """Start `train(watch)`, and return its job, held before the first step."""
    job = partial(WatchedJob, lab, shared_server, framework="tensorflow")
    return lambda train: lab.own(job(train)).join()
