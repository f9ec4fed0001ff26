"""Stock TensorFlow workers that share an address, so that nothing tells their runs apart."""

from stepgate_common.transport.messages import copy_of
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job
from stepgate_server.rules.reports import reports


def find(job: Job) -> list[Finding]:
    findings = [copy_of(report) for report in reports(job, "workers_alike")]
    for finding in findings:
        finding.ClearField("rank")
    return findings
