from types import SimpleNamespace

import pytest

from stepgate.agent import lease


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(lease, "time", clock)
    return clock


def test_a_lease_runs_out_after_its_seconds_of_silence(clock):
    held = lease.Lease(30)
    while not held.has_run_out():
        clock.now += 0.5
    assert 130 <= clock.now <= 130.5


def test_a_worker_that_was_itself_frozen_has_time_to_hear_the_server(clock):
    held = lease.Lease(30)
    for _ in range(2):
        clock.now += 3600
        assert not held.has_run_out()
        clock.now += 1
        held.renew()
    clock.now += 3600
    assert not held.has_run_out()
    clock.now += lease.MAX_DOUBT_SECONDS
    assert held.has_run_out()
