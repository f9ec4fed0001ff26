"""`stepgate.watch` with no server, which needs no JAX."""

import pickle

import pytest

import stepgate


@pytest.fixture(autouse=True)
def unconnected(monkeypatch):
    monkeypatch.delenv("STEPGATE_ADDRESS", raising=False)
    monkeypatch.setattr("stepgate._connection._connected", None)


def test_importing_and_watching_load_no_framework(lab):
    code = (
        "import stepgate, sys; assert stepgate.watch(abs)(-2) == 2;"
        "print(*{'jax', 'keras', 'torch', 'tensorflow', 'stepgate.agent'} & set(sys.modules))"
    )
    assert lab.python("-c", code).finish().strip() == ""


def test_a_watched_step_stands_in_for_the_step():
    class WatchedTrainer:
        @stepgate.watch(copy_donated=True)
        def step(self, x, *, scale=1):
            """One step."""
            return self, x * scale

    trainer = WatchedTrainer()
    assert trainer.step(2, scale=3) == (trainer, 6)
    assert (WatchedTrainer.step.__name__, WatchedTrainer.step.__doc__) == ("step", "One step.")
    assert pickle.loads(pickle.dumps(stepgate.watch(stepgate.watch(abs))))(-1) == 1


def test_watching_a_result_is_refused():
    with pytest.raises(TypeError, match="the training step itself, not a tuple"):
        stepgate.watch(({}, 0.5))
