"""What subscribed consoles are told of each event."""

from stepgate_protos.v1.console_pb2 import SubscribeResponse
from stepgate_server.commands import views
from stepgate_server.commands.blocks import Block, plural, text
from stepgate_server.core.events import JobEvent
from stepgate_server.core.holds import Mode


def notice(event: JobEvent) -> SubscribeResponse:
    job = event.job
    return SubscribeResponse(
        job=job.name,
        event=event.kind,
        blocks=_blocks(event),
        stop=job.stop_number,
        status=views.status_line(job, job.workers[job.focus]),
    )


def _blocks(event: JobEvent) -> list[Block]:
    job = event.job
    if event.finding is not None:
        return [views.findings_block([event.finding], key=f"{event.kind}s")]
    if event.worker is not None:
        hello = event.worker.hello
        return [text(f"Job {job.name} lost rank {hello.rank} on {hello.host} (pid {hello.pid}).")]
    if event.kind == "joined":
        return [text(f"Job {job.name} is joining with {plural(job.world_size, 'worker')}.")]
    if event.kind == "restarted":
        return [text(f"Job {job.name} was restarted. This is attempt {job.attempt + 1}.")]
    if event.kind == "resumed":
        return [text(f"Job {job.name}: {job.note}.")] if job.mode is Mode.SUSPENDED else []
    return [views.stop_block(job, job.workers[job.focus])]
