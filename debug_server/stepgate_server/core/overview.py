"""A job in one message: its state, its counts, and what of it could not be examined."""

from collections import defaultdict

from stepgate_common.control.capabilities import Capability
from stepgate_common.wording import name_ranks, sentence
from stepgate_protos.v1 import jobs_pb2 as pb
from stepgate_server.core.job import Job
from stepgate_server.core.recorded import RecordedJob
from stepgate_server.core.worker import State

_MAX_UNSEEN = 8
_NOT_ATTACHED = (
    "did not attach. Each rank needs Stepgate installed, a route to the server, and the "
    "STEPGATE_* variables, which some launchers do not pass on to other machines"
)


def job_info(job: Job) -> pb.JobInfo:
    hello = job.workers[job.focus].hello
    return pb.JobInfo(
        name=job.name,
        state=state_of(job),
        workers=len(job.workers),
        world_size=job.world_size,
        step=job.step,
        steps=job.steps_seen,
        attempts=job.attempt + 1,
        unseen=_unseen(job),
        findings=len(job.findings),
        warnings=len(job.warnings),
        framework=hello.framework,
        program=hello.program,
        saving=job.saving > 0,
    )


def state_of(job: Job) -> pb.JobState:
    if job.ended:
        return pb.JOB_STATE_ENDED
    if isinstance(job, RecordedJob):
        return pb.JOB_STATE_RECORDED
    if job.stopped:
        return pb.JOB_STATE_HUNG if job.hung else pb.JOB_STATE_HELD
    return pb.JOB_STATE_RUNNING


def _unseen(job: Job) -> list[str]:
    """Say what of a job could not be examined, a sentence each."""
    ranks: dict[str, list[int]] = defaultdict(list)
    for rank in range(job.world_size):
        if (worker := job.latest_workers.get(rank)) is None:
            ranks[_NOT_ATTACHED].append(rank)
        elif reason := worker.status.switched_off:
            step = worker.status.position.step
            ranks[f"went undebugged from step {step:,}: {reason}"].append(rank)
        elif worker.state is State.LOST and not (job.aborted or worker.status.HasField("death")):
            ranks["went silent, so any later step is unseen"].append(rank)
        elif not worker.live and not worker.steps_done and job.steps_seen:
            ranks["made no step that was seen"].append(rank)
        elif job.orders is not None and Capability.HISTORY not in worker.offers:
            ranks["cannot follow --break, --skip-bad-steps or --keep-weights"].append(rank)
    unseen = [sentence(f"{name_ranks(each)} {what}") for what, each in ranks.items()][:_MAX_UNSEEN]
    if kinds := ", ".join(job.failed_kinds):
        unseen.append(f"Stepgate's rule for {kinds} failed, so such a fault may have been missed.")
    return unseen
