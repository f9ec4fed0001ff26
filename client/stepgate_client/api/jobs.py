"""A server's jobs and findings, by typed calls."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import grpc

from stepgate_protos.v1 import jobs_pb2 as pb
from stepgate_protos.v1.jobs_pb2_grpc import JobServiceStub

ANSWER_SECONDS = 20.0


class Jobs:
    """Each call raises CommandError if it is refused, and ServerError if there is no answer."""

    def __init__(
        self, channel: grpc.Channel, calling: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._stub = JobServiceStub(channel)
        self._calling = calling

    def all(self) -> list[pb.JobInfo]:
        """Oldest first."""
        return self._listed(self._stub.ListJobs, pb.ListJobsRequest(), "jobs")

    def workers(self, job: str) -> list[pb.WorkerInfo]:
        return self._listed(self._stub.ListWorkers, pb.ListWorkersRequest(job=job), "workers")

    def findings(self, job: str) -> list[dict[str, Any]]:
        """As the rows of a report: root cause first, and warnings last."""
        found = self._listed(self._stub.ListFindings, pb.ListFindingsRequest(job=job), "findings")
        if not found:
            return []
        from stepgate_common.inspection import display  # A healthy job never pays for numpy.

        return [display.strict(display.finding_row(finding)) for finding in found]

    def kinds(self) -> list[pb.KindInfo]:
        return self._listed(self._stub.ListKinds, pb.ListKindsRequest(), "kinds")

    def detach(self, job: str) -> None:
        with self._calling():
            self._stub.DetachJob(pb.DetachJobRequest(job=job), timeout=ANSWER_SECONDS)

    def abort(self, job: str) -> None:
        with self._calling():
            self._stub.AbortJob(pb.AbortJobRequest(job=job), timeout=ANSWER_SECONDS)

    def _listed(self, method: Any, request: Any, field: str) -> list[Any]:
        items: list[Any] = []
        while True:
            with self._calling():
                response = method(request, timeout=ANSWER_SECONDS)
            items += getattr(response, field)
            if not response.next_page_token:
                return items
            request.page_token = response.next_page_token
