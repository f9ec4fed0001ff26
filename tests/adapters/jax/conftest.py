"""These tests import JAX, and train in threads of their own process through a real server."""

import importlib
import secrets
import threading

import pytest

from stepgate.agent.agent import Agent
from stepgate.agent.identity import Identity
from stepgate_common.transport.address import parse_address
from tests.support.processes import DEADLINE, Lab, eventually


def pytest_ignore_collect(collection_path, config):
    """Collecting a test imports JAX, which is slow and may not be installed."""
    chosen = config.option.markexpr
    wanted = not chosen or "frameworks" in chosen.replace("not frameworks", "")
    return None if wanted or collection_path.name == "test_lazy.py" else True


class WatchedJob:
    """Runs `train(watch)` in a thread, as a job of its own. Call it with console commands."""

    def __init__(self, lab, server, train, framework="jax"):
        watched = importlib.import_module(f"stepgate.adapters.{framework}.watcher").watched

        name = secrets.token_hex(4)
        self.agent = Agent([parse_address(server.address)], Identity(name, name), framework)
        self.result = self.error = None

        def watch(step, copy_donated=None):
            return watched(self.agent, step, copy_donated)

        def run():
            try:
                self.result = train(watch)
            except BaseException as error:
                self.error = error
            self.survived = self.agent.active
            self.agent.close()

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()
        self.console = lab.console(server)
        self._name = name

    def __call__(self, line):
        return self.console(line)

    def join(self):
        eventually(lambda: self._name in str(self("jobs").as_json()))
        self(f"focus {self._name}")
        self("wait")
        return self

    def first_fault(self):
        (finding,) = self("continue")["findings"]
        return finding

    def finish(self, survives=True):
        """Let it train to the end, and return what it returned."""
        self("detach")
        self._thread.join(DEADLINE)
        assert not self._thread.is_alive() and self.survived == survives
        if self.error:
            raise self.error
        return self.result

    def end(self):
        self.agent.close()
        self.agent._protocol.disarm()
        self._thread.join(DEADLINE)


@pytest.fixture(scope="session")
def shared_server():
    lab = Lab()
    yield lab.server()
    lab.close()


@pytest.fixture
def start(lab, shared_server):
    """Start `train(watch)`, and return its job, held before the first step."""
    return lambda train: lab.own(WatchedJob(lab, shared_server, train)).join()
