"""Tell from the workers' statuses which are held, which wait for those, and which have gone."""

import time
from collections.abc import Collection, Sequence

from stepgate_common.control.gate import CUT_OFF_SECONDS, DEATH_SECONDS
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_server.core.replays import STALLED_SECONDS
from stepgate_server.core.worker import State, Worker


def judge_states(workers: Collection[Worker], current: Sequence[Worker], *, hung: bool) -> None:
    """Set each worker's `state`. Only the `current` ones know of the hold that is in force."""
    held = [worker for worker in current if worker.stop]
    fewest = min((worker.status.collective.count for worker in held), default=0)
    inside_step = any(worker.status.stop.place != pb.PLACE_GATE for worker in held)
    trained = any(worker.steps_done for worker in held)
    for worker in workers:
        gone = State.DONE if worker.status.done else State.LOST
        worker.state = State.RUNNING if worker.live else gone
    for worker in current:
        if worker.stop:
            worker.state = State.HELD
        elif hung or (held and _waits(worker.status, fewest, inside_step, trained)):
            worker.state = State.BLOCKED


def awaits_death(worker: Worker) -> bool:
    """Whether a lost worker's monitor may be about to say how it died."""
    unexplained = worker.lost and worker.hello.monitored and not worker.status.HasField("death")
    return unexplained and time.monotonic() - worker.left_at < DEATH_SECONDS


def may_be_held(worker: Worker) -> bool:
    if worker.stop is None or worker.live:
        return worker.stop is not None
    lease = min(worker.hello.lease_seconds, CUT_OFF_SECONDS)
    alive = worker.lost and not worker.status.HasField("death")
    return alive and time.monotonic() - worker.heard_at < lease + STALLED_SECONDS


def _waits(status: pb.Status, held_count: int, held_inside_step: bool, any_trained: bool) -> bool:
    """Whether a rank waits for held peers, which have entered at least `held_count` collectives."""
    collective = status.collective
    if collective.inside and collective.count > held_count:
        return True
    if held_inside_step:
        return status.idle_seconds >= STALLED_SECONDS
    # Peers at the gate have left this collective, so it is far more likely slow than stuck.
    # A rank that has yet to run a model may never do so.
    unlikely = collective.inside or (not status.position.run and any_trained)
    return unlikely and status.idle_seconds >= 4 * STALLED_SECONDS
