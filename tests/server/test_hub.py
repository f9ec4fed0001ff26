"""Restarted ranks, later launches and faults of the server's own, on a hub with no network."""

import asyncio
import functools
import json
import secrets

from stepgate_common.control.capabilities import Capability
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.console_pb2 import Context, ExecuteRequest
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.commands import execute
from stepgate_server.core.directory import MAX_ENDED_JOBS
from stepgate_server.core.heartbeats import keep_time
from stepgate_server.core.hub import Hub
from stepgate_server.rules.diagnosis import Diagnoser

AT_GATE = pb.Stop(number=1, place=pb.PLACE_GATE, reason=pb.REASON_GATE)


def on_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


class Rank:
    """A worker, and its own port."""

    def __init__(self, hub, rank=0, size=1, **hello):
        self.hub, self.refusals, self.beats = hub, {}, 0
        hello.setdefault("offers", [each.value for each in Capability])
        hello = pb.Hello(
            incarnation=secrets.token_hex(8), job="job", rank=rank, world_size=size, **hello
        )
        self.job, self.worker = hub.join(pb.LinkRequest(hello=hello), self)

    def direct(self, directive):
        self.directive = directive

    def beat(self, attended):
        self.beats += 1

    def say(self, step=0, findings=(), *, update=True, **status):
        status = pb.Status(seq=self.directive.seq, position=pb.Position(step=step), **status)
        self.hub.receive(self.job, self.worker, pb.LinkRequest(status=status, findings=findings))
        if update:
            self.hub.update(self.job)

    def leave(self):
        self.hub.leave(self.job, self.worker, self)
        self.hub.update(self.job)


async def error_of(hub, line, **context):
    return (await execute(hub, ExecuteRequest(line=line, context=Context(**context)))).error


@on_a_loop
async def test_an_abort_does_not_reach_the_next_launch_of_the_same_command():
    hub = Hub(Diagnoser())
    quick, slow = Rank(hub, 0, 2), Rank(hub, 1, 2)
    quick.job.abort()
    quick.leave()
    again = Rank(hub, 0, 2)
    assert slow.directive.abort and not again.directive.abort
    slow.leave()
    assert Rank(hub, 1, 2).job is again.job


@on_a_loop
async def test_an_abort_meant_for_a_job_that_has_ended_spares_the_one_after_it():
    hub = Hub(Diagnoser())
    Rank(hub).say(done=True)
    later = Rank(hub)
    assert "repeat `abort`" in await error_of(hub, "abort", job="job")
    assert not later.directive.abort


@on_a_loop
async def test_a_forgotten_job_does_not_pass_its_name_on():
    hub, names = Hub(Diagnoser()), set()
    for _ in range(MAX_ENDED_JOBS + 5):
        rank = Rank(hub)
        rank.say(done=True)
        assert rank.job.name not in names
        names.add(rank.job.name)
    assert len(hub.jobs) == MAX_ENDED_JOBS


@on_a_loop
async def test_a_restarted_rank_inherits_no_skip_and_leaves_its_finding_behind():
    hub = Hub(Diagnoser())
    first, _ = Rank(hub, 0, 2), Rank(hub, 1, 2)
    first.job.set_skip(7)
    first.say(9, [Finding(id=1, kind="exception", step=9, message="KeyError")], done=True)
    first.leave()
    again = Rank(hub, 0, 2)
    again.say()
    assert again.job is first.job and not again.directive.HasField("skip_step")
    assert [(f.kind, f.rank, f.step) for f in again.job.findings] == [("exception", 0, 9)]


@on_a_loop
async def test_a_skipped_nan_is_not_blamed_for_weights_that_are_spoiled_later():
    rank = Rank(Hub(Diagnoser()))
    rank.job.skipped.append(3)
    early = Finding(id=1, kind="non_finite", step=3, phase="forward")
    rank.say(501, [early, Finding(id=2, kind="non_finite", step=500, phase="update")])
    assert [finding.step for finding in rank.job.findings] == [3, 500]


@on_a_loop
async def test_a_step_breakpoint_can_be_deleted_after_a_server_restart():
    hub = Hub(Diagnoser())
    known = pb.Directive(seq=9, hold_at=100, breakpoints=[pb.Breakpoint(id=1, step=100)])
    rank = Rank(hub, directive=known)
    assert rank.directive.hold_at == 100
    assert not await error_of(hub, "delete 1")
    assert not rank.directive.HasField("hold_at")


@on_a_loop
async def test_continue_on_a_running_job_does_not_release_a_stop_that_has_just_come_in(monkeypatch):
    monkeypatch.setattr("stepgate_server.commands.handlers.moving.SETTLE_SECONDS", 0)
    hub = Hub(Diagnoser())
    first, _ = Rank(hub, 0, 2), Rank(hub, 1, 2)
    first.say(stop=pb.Stop(number=1, place=pb.PLACE_OP, reason=pb.REASON_BREAKPOINT), update=False)
    await error_of(hub, "continue -b")
    assert first.directive.released == 0


@on_a_loop
async def test_a_change_is_refused_where_it_could_come_too_late_for_one_rank():
    hub = Hub(Diagnoser())
    held, slow = Rank(hub, 0, 2), Rank(hub, 1, 2)
    for _ in range(3):  # The stop, the pause that follows it, and the common gate.
        held.say(stop=pb.Stop(number=1, place=pb.PLACE_UPDATE, reason=pb.REASON_FAULT), next_gate=1)
        slow.say(idle_seconds=60, next_gate=1)
    assert held.job.states() == {"held": 1, "blocked": 1}
    assert "every rank at the same point" in await error_of(hub, "skip")


@on_a_loop
async def test_a_rule_that_fails_is_logged_once_and_the_job_still_stops(caplog):
    hub = Hub(lambda job: 1 / 0)
    rank = Rank(hub, starting=True)
    waiting = asyncio.create_task(hub.until(lambda: rank.job.stopped))
    await asyncio.sleep(0)
    rank.say()
    rank.say(stop=AT_GATE)
    assert await waiting
    assert caplog.text.count("the diagnosis failed") == 1


@on_a_loop
async def test_a_port_that_fails_does_not_stop_the_other_workers_heartbeats(monkeypatch):
    monkeypatch.setattr("stepgate_server.core.heartbeats.TICK_SECONDS", 0.01)
    hub = Hub(Diagnoser())
    broken, sound = Rank(hub), Rank(hub)
    broken.beat = lambda attended: 1 / 0
    clock = asyncio.create_task(keep_time(hub))
    assert await hub.until(lambda: sound.beats > 2, 10)
    clock.cancel()


@on_a_loop
async def test_a_command_is_refused_for_what_the_workers_do_not_offer():
    hub = Hub(Diagnoser())
    rank = Rank(hub, offers=["move", "something_later"])
    refused = await execute(hub, ExecuteRequest(line="break step 5"))
    assert refused.unsupported and "does not offer that (break)" in refused.error
    assert not rank.directive.breakpoints
    assert not await error_of(hub, "detach")
    mistaken = await execute(hub, ExecuteRequest(line="step many"))
    assert mistaken.error and not mistaken.unsupported


@on_a_loop
async def test_a_detached_job_that_outlives_a_signal_stays_detached():
    rank = Rank(Hub(Diagnoser()))
    assert rank.directive.stop_on_fault
    rank.job.detach()
    rank.job.suspend("a signal")
    rank.job.end_suspension()
    assert not rank.directive.stop_on_fault
    rank.job.add_breakpoint(pb.Breakpoint(step=9))
    assert rank.directive.stop_on_fault and rank.directive.hold_at == 9


async def blocks_of(hub, line):
    return {block.key: block for block in (await execute(hub, ExecuteRequest(line=line))).blocks}


@on_a_loop
async def test_no_findings_says_what_was_examined_and_what_was_not():
    hub = Hub(Diagnoser())
    rank = Rank(hub, size=2)
    assert "no training step was seen" in (await blocks_of(hub, "findings"))["findings"].title
    rank.say(step=8)
    listed, why = await blocks_of(hub, "findings"), await blocks_of(hub, "why")
    assert listed["findings"].title == "No findings in 8 steps on 1 rank."
    assert listed["findings"].title in why["message"].json
    for blocks in (listed, why):
        assert "Rank 1 did not attach" in blocks["note"].json
        assert json.loads(blocks["examined"].json)["steps"] == 8


@on_a_loop
async def test_a_spike_does_not_hide_a_finding_of_its_step():
    hub = Hub(Diagnoser())
    kinds = "loss_spike", "stale_gradients"
    Rank(hub).say(8, [Finding(id=n, kind=kind, step=5) for n, kind in enumerate(kinds, 1)])
    blocks = await blocks_of(hub, "why step 5")
    assert "stale_gradients" in blocks["findings"].json and "loss_spike" in blocks["warnings"].json
