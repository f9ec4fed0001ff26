"""A job whose ranks do what a test tells them to, with no network and no waiting.

The agent's own code turns what they do into the counts and idle times of their statuses.
"""

import asyncio

from stepgate.agent.activity import Activity
from stepgate.agent.progress import ProgressClock
from stepgate_common.language.ignores import Ignore
from stepgate_common.transport.messages import copy_of
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Finding, Location
from stepgate_protos.v1.inspect_pb2 import Answer, Stacks
from stepgate_server.core.job import Job
from stepgate_server.core.worker import Worker
from stepgate_server.rules.diagnosis import Diagnoser

HANG_SECONDS = 10
CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:4410"
TIMED_OUT = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 5000ms"


class Port:
    def __init__(self):
        self.refusals = {}
        self.line, self.calling, self.long_task = 1, "", ""

    def direct(self, directive):
        pass

    def beat(self, attended):
        pass

    async def ask(self, query):
        at = Location(file="/src/train.py", line=self.line, function="main")
        return Answer(stacks=Stacks(training=[at], calling=self.calling, long_task=self.long_task))


class Scene:
    def __init__(self, loop, clock, size, joined=None, ignores=()):
        self.step, self._loop, self._clock = 0, loop, clock
        self._diagnoser = Diagnoser(HANG_SECONDS, [*map(Ignore.parse, ignores)])
        hellos = [
            pb.Hello(job="job", rank=rank, world_size=size, host=f"node{rank}", pid=100 + rank)
            for rank in (range(size) if joined is None else joined)
        ]
        self.job = Job("job", hellos[0])
        self.workers = self.job.workers
        self.frozen = set()
        self.failures_expected = False
        self.activities = {hello.rank: Activity() for hello in hellos}
        self._progress = {r: ProgressClock(each, size) for r, each in self.activities.items()}
        for hello in hellos:
            hello.offers.append("stacks")
            self.job.attach(Worker(hello), Port(), pb.Directive())
        self._hear()

    @property
    def now(self):
        return self._clock.now

    def train(self, steps, weights=None, batch=None, load=None, group=None, seconds=0.1, loss=1.0):
        """Each function takes the rank and the step. By default the job is healthy."""
        for step in range(self.step, self.step + steps):
            for rank, worker in self.workers.items():
                sample = pb.Sample(
                    step=step,
                    replica_group=group(rank) if group else "all",
                    weights=weights(rank, step) if weights else {"w": step},
                    batch=batch(rank, step) if batch else step * 10_000 + rank,
                )
                summary = pb.Summary(
                    steps=[step],
                    seconds=[seconds],
                    load_seconds=[load(rank, step) if load else 0.002],
                    losses=[loss],
                    samples=[sample],
                )
                self.activities[rank].run += 1
                self.activities[rank].enter_collective("all_reduce")
                self.activities[rank].in_collective = False
                worker.status.position.step = step + 1
                worker.receive(pb.LinkRequest(summary=summary))
            self.step = step + 1
            self._hear()
            self.findings()

    def enter(self, ranks, name="all_reduce", line=20, calling="torch.Tensor.backward"):
        for rank in ranks:
            self.activities[rank].enter_collective(name)
            self.stand(rank, line, calling)
        self._hear()

    def stand(self, rank, line, calling=""):
        port = self.workers[rank].port
        port.line, port.calling = line, calling

    def wait(self, seconds, each_second=lambda: None):
        for _ in range(seconds):
            self._clock.now += 1
            each_second()
            self._hear()
            self.findings()

    def report(self, rank, kind, **fields):
        worker = self.workers[rank]
        fields = {"step": worker.status.position.step, "time": self.now, **fields}
        finding = Finding(id=len(worker.reports) + 1, kind=kind, **fields)
        worker.receive(pb.LinkRequest(findings=[finding]))
        worker.heard_at = self.now

    def fail(self, rank, message, **fields):
        self.report(rank, "exception", message=message, subject=message.split(":")[0], **fields)
        self.activities[rank].in_collective = False
        self._hear()
        self.leave([rank])

    def leave(self, ranks, done=True):
        for rank in ranks:
            self._clock.now += 0.01
            worker = self.workers[rank]
            worker.status.done, worker.port = done, None
            worker.heard_at = worker.left_at = self.now

    def findings(self):
        async def turn():
            for _ in range(2):
                self.job.reconcile(self._diagnoser)
                await asyncio.sleep(0)
            assert self.failures_expected or not self.job.failed_kinds
            return self.job.findings

        return self._loop.run_until_complete(turn())

    def verdict(self):
        """Each finding's kind, rank and step."""
        return [(f.kind, f.rank if f.HasField("rank") else None, f.step) for f in self.findings()]

    def _hear(self):
        for worker in self.job.live():
            if worker.rank not in self.frozen:
                status, progress = copy_of(worker.status), self._progress[worker.rank]
                status.ClearField("collective")
                status.position.run = self.activities[worker.rank].run
                progress.update(status.position.step, None, busy=bool(worker.stop), look=False)
                progress.describe(status)
                worker.receive(pb.LinkRequest(status=status))
