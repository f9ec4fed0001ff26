"""The fault suite. `make test-faults` runs all its trials; -k 'long and 137' runs one again."""

import pytest

from tests.faults.trial import FAULTS, Rig, Trial

LONG_RUN = 200
# Each wait has its own deadline, and a trial may have to start ten processes.
pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("faults"))
    yield rig
    rig.close()


def trials(seeds):
    return pytest.mark.parametrize("seed", seeds, ids=lambda n: f"{n}-{FAULTS[n % len(FAULTS)]}")


def test_a_trial_notices_weights_that_differ(rig):
    trial = Trial(rig, 0)
    trial.begin("held at a gate")
    trial.until(lambda: trial.try_commands("set w = w + 1"))
    with pytest.raises(AssertionError, match="other weights"):
        trial.finish()
    trial.lab.close()


@trials(range(len(FAULTS)))
def test_short_run(rig, seed):
    Trial(rig, seed).run()


@pytest.mark.slow
@trials(range(LONG_RUN))
def test_long_run(rig, seed):
    Trial(rig, seed).run()
