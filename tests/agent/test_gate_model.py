"""The real Gate and the real Job, with threads and network replaced by a choice of who is next."""

import random
from collections import deque

import pytest

from stepgate.agent.gate import Gate
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_server.core.holds import Unattended
from stepgate_server.core.job import Job
from stepgate_server.core.worker import State, Worker

STEPS = 50


class Rank:
    """A training loop, cut at every point where another thread could get in."""

    def __init__(self, number, world, breaks_at):
        self.number, self.world, self.breaks_at = number, world, breaks_at
        self.gate, self.down, self.up = Gate(), deque(), deque()
        self.phase, self.collectives, self.sent = "start", 0, None
        self.worker = Worker(pb.Hello(rank=number, world_size=world.size, starting=True))

    def direct(self, directive):
        self.down.append(directive)

    def status(self):
        status = self.gate.report()
        status.position.step = self.gate.step
        status.collective.count, status.collective.inside = self.collectives, self.phase == "reduce"
        return status

    def can_train(self):
        if self.gate.stop is not None:
            return not self.gate.report().HasField("stop")
        if self.phase == "reduce":
            return all(peer.collectives >= self.collectives for peer in self.world.ranks)
        return self.gate.directive.seq > 0 and self.gate.step < self.world.steps

    def train(self):
        if self.gate.stop is not None:
            assert self.gate.try_leave()
        elif self.phase in ("start", "update"):
            if not self.gate.reach(int(self.phase == "update")):
                self.gate.enter(pb.Stop(place=pb.PLACE_GATE, reason=pb.REASON_GATE))
            self.phase = "forward"
        elif self.phase == "forward":
            if self.gate.step in self.breaks_at:
                self.gate.enter(pb.Stop(place=pb.PLACE_OP, reason=pb.REASON_BREAKPOINT))
            self.phase = "backward"
        elif self.phase == "backward":
            self.collectives, self.phase = self.collectives + 1, "reduce"
        else:
            self.phase = "update"

    def hear(self):
        self.gate.apply(self.down.popleft())

    def hear_twice(self):
        self.gate.apply(self.down[0])

    def speak(self):
        self.sent = self.status()
        self.up.append(self.sent)
        if self.world.instant:
            self.be_heard()

    def be_heard(self):
        self.worker.receive(pb.LinkRequest(status=self.up.popleft()))
        self.world.job.reconcile(lambda job: [])

    def moves(self):
        possible = (
            (self.train, self.can_train()),
            (self.hear, self.down),
            (self.speak, len(self.up) < 3 and self.status() != self.sent),
            (self.be_heard, self.up),
        )
        return [move for move, enabled in possible if enabled]


class World:
    def __init__(self, size, breaks=(), steps=STEPS, instant=False, job_type=Job):
        self.size, self.steps, self.instant = size, steps, instant
        self.ranks = [
            Rank(n, self, {step for rank, step in breaks if rank == n}) for n in range(size)
        ]
        self.job = job_type("job", self.ranks[0].worker.hello, Unattended.START_AND_FAULTS)
        for rank in self.ranks:
            self.job.attach(rank.worker, rank, pb.Directive())
        self.settle(random.Random(0))

    def moves(self):
        return [move for rank in self.ranks for move in rank.moves()]

    def wander(self, rng, count):
        for _ in range(count):
            if repeats := [rank for rank in self.ranks if rank.down and rng.random() < 0.1]:
                repeats[0].hear_twice()
            if moves := self.moves():
                rng.choice(moves)()
                self.check_belief()

    def settle(self, rng):
        while self.moves():
            self.wander(rng, 1)
        assert self.job.stopped, "deadlock: nothing can move, and the job is not stopped"

    def check_belief(self):
        """Once the server says that the job is stopped, no rank may be able to get any further."""
        if self.job.stopped:
            assert not any(rank.can_train() for rank in self.ranks)

    def held_at_one_gate(self):
        assert all(rank.worker.state is State.HELD for rank in self.ranks)
        assert all(rank.gate.stop.place == pb.PLACE_GATE for rank in self.ranks)
        (step,) = {rank.gate.step for rank in self.ranks}
        return step

    def key(self):
        """All that decides what can happen next, for the exhaustive search."""
        ranks = [
            (r.phase, r.collectives, r.status(), r.sent, r.worker.status, *r.down, "|", *r.up)
            for r in self.ranks
        ]
        flat = [part for rank in ranks for part in rank]
        parts = [p.SerializeToString() if hasattr(p, "SerializeToString") else p for p in flat]
        return (*parts, self.job.hold_at, *(r.gate.stop is None for r in self.ranks))


def random_pauses(seed, job_type=Job):
    rng = random.Random(seed)
    world = World(rng.randint(1, 4), job_type=job_type)
    for _ in range(3):
        before = world.held_at_one_gate()
        world.job.resume()
        world.wander(rng, rng.randint(0, 40))
        world.job.pause()
        world.settle(rng)
        assert world.held_at_one_gate() >= before
        after, count = world.held_at_one_gate(), rng.randint(1, 2)
        world.job.resume(steps=count)
        world.settle(rng)
        assert world.held_at_one_gate() == after + count


def test_a_pause_at_any_moment_holds_every_rank_at_one_gate():
    for seed in range(150):
        random_pauses(seed)


def test_the_model_catches_a_server_that_does_not_align_the_ranks():
    class Careless(Job):
        def _publish(self, **options):
            self._plan.floor = min(self._plan.floor, 1)
            return super()._publish(**options)

    with pytest.raises(AssertionError):
        for seed in range(150):
            random_pauses(seed, Careless)


def test_a_late_step_breakpoint_still_stops_every_rank_together():
    for seed in range(150):
        rng = random.Random(seed)
        world = World(3)
        world.job.resume()
        world.wander(rng, rng.randint(0, 100))
        world.job.add_breakpoint(pb.Breakpoint(step=2))
        world.settle(rng)
        assert world.held_at_one_gate() >= 2


def test_no_stop_inside_a_step_is_missed_and_its_peers_wait_for_it():
    for seed in range(150):
        rng = random.Random(seed)
        breaks = {(rng.randrange(3), rng.randrange(4)) for _ in range(3)}
        world, seen = World(3, breaks), set()
        world.job.add_breakpoint(pb.Breakpoint(step=5))
        while world.job.step < 5:
            world.job.resume()
            world.settle(rng)
            own = {(r.number, r.gate.step) for r in world.ranks if r.worker.own_stop}
            assert not own & seen
            seen |= own
            for rank in world.ranks:
                waits = bool(own) and not rank.worker.own_stop
                assert rank.worker.state is (State.BLOCKED if waits else State.HELD)
        assert seen == breaks


def test_every_interleaving_of_a_pause_over_two_ranks_ends_at_one_gate():
    def replay(path):
        world = World(2, instant=True)  # Late statuses are left to the seeded tests.
        world.job.resume(steps=1)
        for rank in world.ranks:  # The release is heard first, to keep the search small.
            rank.hear()
            rank.speak()
        for choice in path:
            world.job.pause() if choice is None else world.moves()[choice]()
        return world

    seen, paths, endings = set(), [()], set()
    while paths:
        path = paths.pop()
        world, paused = replay(path), None in path
        if (key := (paused, world.key())) in seen:
            continue
        seen.add(key)
        world.check_belief()
        moves = world.moves()
        # Until the pause, what the ranks report has no effect, so only training is explored.
        choices = [n for n, move in enumerate(moves) if paused or move.__name__ == "train"]
        paths += [(*path, choice) for choice in choices + [None] * (not paused)]
        if paused and not moves:
            assert world.job.stopped
            endings.add(world.held_at_one_gate())
    assert endings == {0, 1}
