import re
import sys
from pathlib import Path

import pytest

from tests.support.fixtures import line_of
from tests.support.processes import BIN, Lab

TRAIN = Path(__file__).parent / "programs/train.py"


def at(label):
    return line_of(TRAIN, label)


def command(*how, ranks=1, script=TRAIN):
    launcher = [BIN / "torchrun", "--standalone", "--nproc-per-node", ranks]
    return [str(word) for word in (*(launcher if ranks > 1 else [sys.executable]), script, *how)]


def endings(printed):
    return sorted(re.findall(r"rank \d ends \d \d -?0x[\w.]+p[+-]\d+", printed))


@pytest.fixture(scope="session")
def alone():
    """How the job ends with no debugger, by its number of ranks."""
    known, lab = {}, Lab()

    def alone(ranks=1):
        if ranks not in known:
            known[ranks] = endings(lab.start(*command(ranks=ranks)).finish())
        assert len(known[ranks]) == ranks
        return known[ranks]

    yield alone
    lab.close()


@pytest.fixture
def held(lab):
    """Starts the job on a server of its own, and returns it with a console at its first stop."""

    def held(*how, ranks=1, options=(), **env):
        server = lab.server(*options)
        run = "stepgate", "run", "--debugger", server.address, "--"
        job, console = lab.start(*run, *command(*how, ranks=ranks), env=env), lab.console(server)
        console("wait")
        return job, console

    return held
