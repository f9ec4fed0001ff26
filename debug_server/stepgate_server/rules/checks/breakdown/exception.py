"""An error that ended a rank: the first one raised, and not those that it caused in its peers."""

from stepgate_common.transport.messages import copy_of
from stepgate_common.wording import name_ranks
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.rules.facts import Facts
from stepgate_server.rules.registry import Kind, Severity

KIND = Kind(
    "exception",
    Severity.HARMFUL,
    "an error that the script did not catch",
    blames="the first to raise",
    order=20,
    as_effect="rank {rank} raised {subject} at step {step}",
    breakdown=True,
)


def find(facts: Facts) -> list[Finding]:
    """While its rank runs on, the script may yet catch an error."""
    job, errors = facts.job, facts.errors
    first, *later = errors.own or errors.of_peers
    worker = job.workers[first.rank]
    if worker.live and not (worker.stop or facts.hung or (errors.own and errors.of_peers)):
        return []
    root = copy_of(first)
    if not errors.own:
        root.fix = "No rank was seen to cause this. Check the network, and the group's timeout."
    if others := {report.rank for report in later} - {root.rank}:
        root.consequences.append(f"{name_ranks(others)} then raised too")
    return [root]
