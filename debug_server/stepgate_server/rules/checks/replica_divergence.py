"""Replicas whose weights differ."""

from collections import defaultdict
from dataclasses import dataclass

from stepgate_common.wording import name_ranks
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job
from stepgate_server.rules.facts import Facts
from stepgate_server.rules.registry import Kind, Severity, rule
from stepgate_server.rules.samples import Round

KIND = Kind(
    "replica_divergence",
    Severity.HARMFUL,
    "replicas hold different weights",
    blames="the odd one out, if there is one",
    order=60,
    # A weight that only one rank leaves alone is how the replicas came apart.
    explains=lambda job, cause, effect: effect.kind == "not_updated" and effect.HasField("rank"),
    as_effect="the replicas' weights came apart at step {step}",
)
MAX_WEIGHTS = 1000
_FROM_THE_START = (
    "Check that every rank starts from the same weights, that each forward pass goes through the "
    "data-parallel wrapper so that gradients are averaged, and that the optimizer's settings do "
    "not depend on the rank."
)
_TENSOR_PARALLEL = (
    "Tensor parallel leaves this weight whole on every rank. Start it from one seed, and if it "
    "sees only this rank's heads or positions, sum its gradient over the group."
)
_LATER = (
    "Look for what only some ranks did just before: loading a checkpoint, stepping a scheduler, "
    "skipping an update, or changing weights or gradients after the all-reduce."
)


@dataclass
class _Split:
    """A weight that differed when last sampled, as it was when it first did."""

    step: int
    groups: list[list[int]]
    """The ranks that agreed with one another, the largest group first."""
    agreed_at: int | None


@rule(KIND)
class Divergence:
    """Weights that come together again, as after periodic averaging, are forgotten."""

    def __init__(self) -> None:
        self._splits: dict[str, dict[str, _Split]] = defaultdict(dict)
        self._agreed_at: dict[str, int] = {}
        self._confirmed: set[str] = set()

    def __call__(self, facts: Facts) -> list[Finding]:
        for entry in facts.rounds:
            self._see(entry)
        return self._find(facts.job)

    def _see(self, entry: Round) -> None:
        splits = self._splits[entry.group]
        was_split = bool(splits)
        by_name: dict[str, dict[int, list[int]]] = defaultdict(dict)
        for weights, ranks in entry.weights.items():
            for name, value in weights:
                by_name[name].setdefault(value, []).extend(ranks)
        for name, by_value in by_name.items():
            groups = sorted(by_value.values(), key=len, reverse=True)
            if len(groups) > 1:
                if was_split:
                    self._confirmed.add(entry.group)
                if name not in splits and len(splits) < MAX_WEIGHTS:
                    splits[name] = _Split(entry.step, groups, self._agreed_at.get(entry.group))
            elif name in splits and set(groups[0]).issuperset(_ranks(splits[name])):
                del splits[name]
        if not splits:
            self._agreed_at[entry.group] = entry.step
            self._confirmed.discard(entry.group)

    def _find(self, job: Job) -> list[Finding]:
        """One sample is enough only when no second one can come."""
        split = [
            splits
            for group, splits in self._splits.items()
            if splits and (group in self._confirmed or job.ended)
        ]
        if not split:
            return []
        split.sort(key=lambda splits: min(each.step for each in splits.values()))
        group = next(name for name, splits in self._splits.items() if splits is split[0])
        finding = _describe(group, split[0])
        if others := [r for splits in split[1:] for r in _ranks(next(iter(splits.values())))]:
            finding.consequences.append(f"the replica groups of {name_ranks(others)} differ too")
        return [finding]


def _ranks(split: _Split) -> list[int]:
    return [rank for alike in split.groups for rank in alike]


def _describe(group: str, splits: dict[str, _Split]) -> Finding:
    name = min(splits, key=lambda name: (splits[name].step, name))
    first = splits[name]
    finding = Finding(kind="replica_divergence", step=first.step, subject=name, evidence="observed")
    most, *rest = first.groups
    if len(most) > len(rest[0]):
        odd = [rank for alike in rest for rank in alike]
        how = f"on {name_ranks(odd)} differs from the copy on {name_ranks(most)}"
        if len(odd) == 1:
            finding.rank = odd[0]
    else:
        how = f"differs between {name_ranks(_ranks(first))}"
    finding.message = f"After step {first.step}, {name} {how}."
    if first.agreed_at is not None:
        finding.message += f" The weights sampled after step {first.agreed_at} agreed."
    if more := len(splits) - 1:
        finding.message += f" {more} more sampled weight{'s differ' if more > 1 else ' differs'}."
    finding.fix = _FROM_THE_START if first.agreed_at is None else _LATER
    if "tensor-parallel" in group:
        finding.fix = _TENSOR_PARALLEL
    return finding
