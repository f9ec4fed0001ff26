"""Gather the ranks for a replay that needs several of them, and tell each who has come.

Nothing rests on this for safety: a replay's collectives use connections of their own. It only
spares the ranks from waiting for one that is not coming.
"""

import asyncio
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from stepgate_common.errors import StepgateError
from stepgate_protos.v1.inspect_pb2 import Query, ReplayInvitation, ReplayRoster
from stepgate_server.core.worker import Worker

GATHER_SECONDS = 30.0
STALLED_SECONDS = 5.0
"""A rank that makes no progress for this long, beside a held one, is taken to wait for it."""


@dataclass
class _ReplayRound:
    number: int
    step: int
    deadline: float
    invited: dict[Worker, asyncio.Task[None]] = field(default_factory=dict)


class ReplayRounds:
    """One job's joint replays, one at a time."""

    def __init__(self) -> None:
        self._round: _ReplayRound | None = None
        self._sending: set[asyncio.Task[None]] = set()

    def follow(self, live: Sequence[Worker]) -> None:
        asking = [w for w in live if w.status.replay.number > w.replay_answered]
        if self._round and not any(w.status.replay.step == self._round.step for w in asking):
            self._round = None
        if not asking:
            return
        if self._round is None:
            # The number names connections, so it must not repeat after a restart of the server.
            step, deadline = asking[0].status.replay.step, time.monotonic() + GATHER_SECONDS
            self._round = _ReplayRound(secrets.randbits(62) + 1, step, deadline)
        present = self._round
        come = {w for w in asking if w.status.replay.step == present.step}
        wishes = [w.status.replay for w in come]
        wanted = min((r.micro_batch for r in wishes if r.HasField("micro_batch")), default=None)
        furthest = max(worker.status.position.step for worker in come)
        others = [worker for worker in live if worker not in come]
        for worker in others:
            if worker.stop and worker not in present.invited:
                call = ReplayInvitation(round=present.number, step=present.step, micro_batch=wanted)
                present.invited[worker] = self._send(worker, Query(invitation=call))
        awaited = any(_may_come(worker, present, furthest) for worker in others)
        if awaited and time.monotonic() < present.deadline:
            return
        self._round, ranks = None, sorted(worker.rank for worker in come)
        for worker in come:
            worker.replay_answered = number = worker.status.replay.number
            roster = ReplayRoster(
                round=present.number, request=number, ranks=ranks, micro_batch=wanted
            )
            self._send(worker, Query(roster=roster))

    def _send(self, worker: Worker, query: Query) -> asyncio.Task[None]:
        async def send() -> None:
            with suppress(StepgateError):
                await worker.ask(query)

        task = asyncio.create_task(send())
        self._sending.add(task)
        task.add_done_callback(self._sending.discard)
        return task


def _may_come(worker: Worker, present: _ReplayRound, step: int) -> bool:
    if worker in present.invited:
        return not present.invited[worker].done()
    status = worker.status
    return status.position.step <= step and status.idle_seconds < STALLED_SECONDS * (
        1 if status.collective.inside else 4
    )
