"""The fault suite. `make test-faults` runs all its trials; -k 'long and 137' runs one again."""

import pkgutil

import pytest

from tests.faults.graph_trial import HOOKS, GraphTrial
from tests.faults.torch_trial import TorchTrial
from tests.faults.trial import OUTAGES, Rig

LONG_RUN = 200
# Each wait has its own deadline, and a trial may have to start ten processes.
pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("faults"))
    yield rig
    rig.close()


def trials(kind, seeds):
    return pytest.mark.parametrize("seed", seeds, ids=lambda n: f"{n}-{kind.fault_of(n)}")


@pytest.mark.parametrize("kind", [GraphTrial, pytest.param(TorchTrial, marks=pytest.mark.stacks)])
def test_a_trial_notices_weights_that_differ(rig, kind):
    trial = kind(rig, 0)
    trial.begin("held at a gate")
    trial.until(lambda: trial.try_commands("set WEIGHT = 1"))
    with pytest.raises(AssertionError, match="other weights"):
        trial.finish()
    trial.lab.close()


@pytest.mark.parametrize("hook", HOOKS)
def test_each_hook_that_the_long_trials_break_exists(hook):
    assert callable(pkgutil.resolve_name(hook))


@trials(GraphTrial, range(len(GraphTrial.FAULTS)))
def test_short_graph_run(rig, seed):
    GraphTrial(rig, seed).run()


@pytest.mark.stacks
@trials(TorchTrial, range(len(OUTAGES), len(TorchTrial.FAULTS)))
def test_short_torch_run(rig, seed):
    TorchTrial(rig, seed).run()


@pytest.mark.slow
@trials(GraphTrial, range(LONG_RUN))
def test_long_graph_run(rig, seed):
    GraphTrial(rig, seed).run()


@pytest.mark.slow
@trials(TorchTrial, range(LONG_RUN))
def test_long_torch_run(rig, seed):
    TorchTrial(rig, seed).run()
