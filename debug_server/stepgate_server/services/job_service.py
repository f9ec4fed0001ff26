"""stepgate.v1.JobService."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from stepgate_common.control.capabilities import Capability
from stepgate_common.errors import StepgateError, quoted
from stepgate_protos.v1 import jobs_pb2 as pb
from stepgate_server.commands.call import refuse_if_changing
from stepgate_server.core.hub import Hub
from stepgate_server.core.job import Job
from stepgate_server.core.overview import job_info
from stepgate_server.core.worker import State
from stepgate_server.rules.registry import in_order

PAGE_BYTES = 1 << 20
ABORT_SECONDS = 10.0
Context = grpc.aio.ServicerContext[Any, Any]
_Item = TypeVar("_Item", bound=Message)


class JobService:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    async def ListJobs(self, request: pb.ListJobsRequest, context: Context) -> pb.ListJobsResponse:
        jobs = [job_info(job) for job in self._hub.jobs.values()]
        page, token = await _page(jobs, request.page_token, context)
        return pb.ListJobsResponse(jobs=page, next_page_token=token)

    async def ListWorkers(
        self, request: pb.ListWorkersRequest, context: Context
    ) -> pb.ListWorkersResponse:
        job = await self._job(request.job, context)
        workers = [
            pb.WorkerInfo(rank=rank, host=w.hello.host, pid=w.hello.pid, lost=w.state is State.LOST)
            for rank, w in sorted(job.workers.items())
        ]
        page, token = await _page(workers, request.page_token, context)
        return pb.ListWorkersResponse(workers=page, next_page_token=token)

    async def ListFindings(
        self, request: pb.ListFindingsRequest, context: Context
    ) -> pb.ListFindingsResponse:
        job = await self._job(request.job, context)
        page, token = await _page([*job.findings, *job.warnings], request.page_token, context)
        return pb.ListFindingsResponse(findings=page, next_page_token=token)

    async def ListKinds(
        self, request: pb.ListKindsRequest, context: Context
    ) -> pb.ListKindsResponse:
        kinds = [
            pb.KindInfo(name=kind.name, meaning=kind.meaning, breakdown=kind.breakdown)
            for kind in in_order()
        ]
        page, token = await _page(kinds, request.page_token, context)
        return pb.ListKindsResponse(kinds=page, next_page_token=token)

    async def DetachJob(
        self, request: pb.DetachJobRequest, context: Context
    ) -> pb.DetachJobResponse:
        job = await self._job(request.job, context)
        async with _refusing(context):
            if not job.ended:
                job.require(Capability.MOVE)
                refuse_if_changing(job)
                job.detach()
                self._hub.update(job)
        return pb.DetachJobResponse()

    async def AbortJob(self, request: pb.AbortJobRequest, context: Context) -> pb.AbortJobResponse:
        job = await self._job(request.job, context)
        async with _refusing(context):
            if not job.ended:
                job.require(Capability.ABORT)
                job.abort()
                self._hub.update(job)
                await self._hub.until(lambda: job.ended, ABORT_SECONDS)
        return pb.AbortJobResponse()

    async def _job(self, name: str, context: Context) -> Job:
        if name not in self._hub.jobs:
            words = f"No job is named {quoted(name)}. ListJobs gives the names."
            await context.abort(grpc.StatusCode.NOT_FOUND, words)
        return self._hub.jobs[name]


@asynccontextmanager
async def _refusing(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except StepgateError as error:
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))


async def _page(items: Sequence[_Item], token: str, context: Context) -> tuple[list[_Item], str]:
    """Return the items that a token asks for, and the next token: the index of the first left."""
    if token and not (token.isascii() and token.isdigit() and len(token) < 10):
        words = "The page token is not one that this server gave. Start with an empty one."
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, words)
    start = end = int(token or 0)
    size = 0
    while end < len(items) and size < PAGE_BYTES:
        size, end = size + items[end].ByteSize(), end + 1
    return list(items[start:end]), str(end) if end < len(items) else ""
