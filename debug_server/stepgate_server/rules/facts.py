"""What a rule is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stepgate_server.core.job import Job
from stepgate_server.rules.errors import Errors
from stepgate_server.rules.samples import Round
from stepgate_server.rules.stalls.stacks import StackSamples
from stepgate_server.rules.stalls.tracking import Stall


@dataclass(frozen=True)
class Facts:
    """All of it is for reading."""

    job: Job
    """Its `workers`, by rank, each have a `status`, a `history` and their own `reports`."""
    rounds: Sequence[Round]
    """The replicas' fingerprints that are new since the rule was last called, oldest first."""
    replica_groups: Mapping[int, str]
    """The group of each rank that has replicas."""
    errors: Errors
    stall: Stall | None
    """Who has waited for whom since the job last moved, if for long enough to notice."""
    stacks: StackSamples
    """The stacks taken in that time."""
    hung: bool
