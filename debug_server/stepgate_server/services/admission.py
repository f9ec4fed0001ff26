"""What the server accepts from a worker. The core may then keep and trust what it is given."""

from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from stepgate_common.errors import StepgateError
from stepgate_common.transport.bounds import MAX_FINDING_BYTES, cut_to
from stepgate_common.transport.messages import copy_of
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_server.core.history import MAX_SAMPLES
from stepgate_server.core.worker import MAX_REPORTS
from stepgate_server.services.stream_port import MAX_PENDING

MAX_LINK_BYTES = 8 << 20
MAX_HELLO_BYTES = 1 << 20
MAX_STATUS_BYTES = 16 << 10
MAX_SAMPLE_BYTES = 8 << 10
MAX_BATCH = 8192
"""The most steps, and the most watched values, in one message."""
MAX_CURVES = 512
MAX_COLLECTIVES_BYTES, MAX_CALL_BYTES = 2 << 20, 2 << 10
MAX_TENSOR_NAME = 1024
MAX_COUNT = 2**62
"""Steps and sequence numbers are added to, and stored as signed 64-bit numbers."""
_Kind = TypeVar("_Kind", bound=Message)


def parse(kind: type[_Kind], data: bytes) -> _Kind:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise StepgateError(f"The worker sent a damaged {kind.__name__}.") from None


def parse_upload_request(data: bytes) -> pb.UploadRequest:
    _at_most(len(data), MAX_LINK_BYTES, "bytes in a message")
    return parse(pb.UploadRequest, data)


def parse_death_report(data: bytes) -> pb.ReportDeathRequest:
    _at_most(len(data), MAX_HELLO_BYTES, "bytes in a report")
    report = parse(pb.ReportDeathRequest, data)
    _at_most(report.death.step, MAX_COUNT, "as a step or a count")
    collectives = copy_of(report.death.collectives)
    _check_collectives(collectives)
    report.death.ClearField("collectives")
    cut_to(report.death, MAX_STATUS_BYTES)
    report.death.collectives.CopyFrom(collectives)
    return report


def parse_link_request(data: bytes) -> pb.LinkRequest:
    """Return a worker's message, with long texts cut. Raises StepgateError past a limit."""
    _at_most(len(data), MAX_LINK_BYTES, "bytes in a message")
    message = parse(pb.LinkRequest, data)
    summary, status = message.summary, message.status
    if message.HasField("hello"):
        _check_hello(message.hello)
    _at_most(len(message.findings), MAX_REPORTS, "findings in a message")
    _at_most(len(message.answers), MAX_PENDING, "answers in a message")
    _at_most(len(summary.samples), MAX_SAMPLES, "samples in a message")
    _at_most(max(len(summary.steps), len(summary.watched)), MAX_BATCH, "values in a batch")
    _at_most(max(len(summary.batches), len(summary.layers)), MAX_BATCH, "values in a batch")
    _at_most(len(summary.curves), MAX_CURVES, "curves in a message")
    _check_collectives(summary.collectives)
    at = status.position
    counts = [status.seq, status.next_gate, status.dropped, status.stop.number]
    counts += [status.replay.number, status.replay.step, abs(at.first_step)]
    counts += [at.step, at.run, at.epoch, at.step_runs, status.collective.count, *summary.steps]
    counts += [each.step for each in summary.batches] + [each.step for each in summary.layers]
    counts += [max(curve.steps, default=0) for curve in summary.curves]
    cut_to(status, MAX_STATUS_BYTES)
    for finding in message.findings:
        counts += [finding.id, finding.step]
        cut_to(finding, MAX_FINDING_BYTES)
    for sample in summary.samples:
        counts.append(sample.step)
        cut_to(sample, MAX_SAMPLE_BYTES)
    for watched in summary.watched:
        counts.append(watched.step)
        if len(watched.stats.name) > MAX_TENSOR_NAME:
            watched.stats.name = watched.stats.name[:MAX_TENSOR_NAME]
    _at_most(max(counts), MAX_COUNT, "as a step or a count")
    return message


def _check_collectives(log: pb.CollectiveLog) -> None:
    _at_most(log.ByteSize(), MAX_COLLECTIVES_BYTES, "bytes of collectives in a message")
    _at_most(
        max((max(run.first, run.step) for run in log.runs), default=0),
        MAX_COUNT,
        "as a step or a count",
    )
    for call in log.calls:
        cut_to(call, MAX_CALL_BYTES)


def _check_hello(hello: pb.Hello) -> None:
    _at_most(hello.ByteSize(), MAX_HELLO_BYTES, "bytes in a hello")
    known = hello.directive
    counts = [known.seq, known.hold_at, known.skip_step, known.goal.id]
    counts += [breakpoint.step for breakpoint in known.breakpoints]
    _at_most(max(counts), MAX_COUNT, "as a step or a count")


def _at_most(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise StepgateError(f"A worker may send at most {limit:,} {what}, not {amount:,}.")
