"""What the rules say of a job. They change nothing themselves: the job acts on this."""

from collections.abc import Sequence
from typing import NamedTuple

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.worker import Worker


class JobVerdict(NamedTuple):
    findings: Sequence[Finding] = ()
    """Root cause first, and warnings last."""
    hung: bool = False
    """Whether the ranks wait for one that is not coming."""
    stacks_wanted: Sequence[Worker] = ()
    failed_kinds: Sequence[str] = ()
    """The kinds whose rule has raised an error, so that one may have been missed."""
