"""A rank is not called idle before two readings, a second apart, have shown it."""

from types import SimpleNamespace

import pytest

from stepgate_protos.v1.inspect_pb2 import Stacks
from stepgate_server.core.worker import StackAnswer
from stepgate_server.rules.stalls import stacks


@pytest.mark.parametrize(("cores", "computes"), [(1.0, True), (0.0, False)])
def test_a_slow_first_answer_leaves_time_for_work_before_the_second(monkeypatch, cores, computes):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(stacks, "time", clock)
    seen, worker = stacks.StackSamples(), SimpleNamespace(rank=0, live=True)

    def asked():
        seen.look_at([worker], every=1)
        return bool(seen.take_requests())

    def answer():
        worker.stack_answer = StackAnswer(now, Stacks(cpu_seconds=cores * now))
        seen.take_answers()

    now = 1.0
    assert asked()
    now = 5.0
    answer()
    assert not asked() and seen.awaits(0)
    now = 6.0
    assert asked()
    answer()
    assert not seen.awaits(0) and seen.computes(0, 1) == computes
