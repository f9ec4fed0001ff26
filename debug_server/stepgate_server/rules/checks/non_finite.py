"""The first NaN or Inf that reached a loss, a gradient or a weight: where it was born."""

import math

from stepgate_common.findings import EVALUATION
from stepgate_common.inspection.explain import EVERY_OP
from stepgate_common.transport.messages import copy_of
from stepgate_common.wording import name_ranks
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job
from stepgate_server.rules.facts import Facts
from stepgate_server.rules.registry import Kind, Severity, rule
from stepgate_server.rules.reports import add_rows, reports

NEAR_STEPS = 10
_PHASES = {"input": 0, "forward": 1, "backward": 2}


def _explains(job: Job, cause: Finding, effect: Finding) -> bool:
    worker = job.workers.get(effect.rank) if effect.HasField("rank") else None
    spoiled = worker is not None and not all(map(math.isfinite, worker.history.losses[-1:]))
    return effect.kind == "replica_divergence" or spoiled or effect.step <= cause.step + NEAR_STEPS


KIND = Kind(
    "non_finite",
    Severity.HARMFUL,
    "a NaN or an Inf reached the loss, a gradient or a weight",
    blames="where it was born",
    order=10,
    explains=_explains,
)


@rule(KIND)
def find(facts: Facts) -> list[Finding]:
    faults = _faults(facts.job)
    warnings = [r for r in reports(facts.job, "non_finite") if r.warning and not r.skipped]
    dropped = _first([each for each in warnings if each.subject != EVALUATION], faults)
    evaluated = _first([each for each in warnings if each.subject == EVALUATION], faults)
    return faults + _skipped(facts.job) + dropped + evaluated


def _skipped(job: Job) -> list[Finding]:
    """Warn of each step that `--skip-bad-steps` dropped."""
    steps: dict[int, list[Finding]] = {}
    for report in sorted((r for r in reports(job, "non_finite") if r.skipped), key=_order):
        steps.setdefault(report.step, []).append(report)
    found = []
    for step, episode in steps.items():
        skips = {rank: w.history.curve("skipped") for rank, w in job.workers.items()}
        ranks = {rank for rank, curve in skips.items() if curve and curve.at(step) is not None}
        others = job.workers.keys() - ranks - {report.rank for report in episode}
        if not others or job.step > step or job.ended:
            found.append(root := _root(episode))
            but = f", except on {name_ranks(others)}, where it was finite" if others else ""
            root.consequences.insert(0, f"the update was dropped{but}")
    return found


def _first(warnings: list[Finding], faults: list[Finding]) -> list[Finding]:
    """Warn of the first that stayed out of the weights, unless that began one of the faults."""
    if not warnings:
        return []
    first, *rest = sorted(warnings, key=lambda each: (_evidence_order(each), _order(each)))
    first = copy_of(first)
    alike = [each.rank for each in rest if _evidence_order(each) == _evidence_order(first)]
    if first.secondary or (alike and not first.op):  # Any of them may have got it from another.
        first.ClearField("rank")
        first.ClearField("rows")
    return [] if any(fault.step <= first.step for fault in faults) else [first]


def _evidence_order(report: Finding) -> tuple[int, bool, bool, bool]:
    own = report.spared or report.subject == "loss"
    return report.step, report.secondary, not report.op, not own


def _faults(job: Job) -> list[Finding]:
    episodes: list[list[Finding]] = []
    faults = [report for report in reports(job, "non_finite") if not report.warning]
    for report in sorted(faults, key=_order):
        if episodes and _follows(job, episodes[-1][-1], report):
            episodes[-1].append(report)
        else:
            episodes.append([report])
    episodes = [_with_giver(job, episode) for episode in episodes]
    return [_root(episode) for episode in episodes if _is_decided(job, episode)]


def _with_giver(job: Job, episode: list[Finding]) -> list[Finding]:
    """A rank may spoil only other ranks' shards. Its own update is sound, so it only warns."""
    first = episode[0]
    spared = (each for each in reports(job, "non_finite") if each.spared and not each.secondary)
    givers = [each for each in spared if each.step == first.step]
    if not (first.secondary and givers):
        return episode
    giver = copy_of(min(givers, key=_order))
    giver.warning = False
    giver.ClearField("consequences")
    if not giver.op:
        giver.evidence, giver.fix = "not_reproduced", EVERY_OP
        giver.message = (
            "This rank's gradients were not finite before they were reduced. Its own shard was "
            "spared and it went on, so the step could not be replayed."
        )
    return [giver, *episode]


def _follows(job: Job, last: Finding, report: Finding) -> bool:
    if report.step == last.step:
        return True
    if last.step in job.skipped:  # That NaN never reached the weights.
        return False
    # Weights that an earlier NaN spoiled are that NaN's doing, however late they are seen.
    unexplained = report.secondary or not report.phase
    return report.phase == "update" or (unexplained and report.step == last.step + 1)


def _order(report: Finding) -> tuple[float, ...]:
    """What a rank is seen to have made comes first, then what it may have, then what it got."""
    standing = 3 if report.phase == "update" else 2 if report.secondary else not report.phase
    batch = report.micro_batch if report.HasField("micro_batch") else math.inf
    return report.step, standing, batch, _PHASES.get(report.phase, 0), report.rank


def _is_decided(job: Job, episode: list[Finding]) -> bool:
    """The infected report at once and the culprit after its replay, so wait for the culprit."""
    everyone = len({report.rank for report in episode}) >= job.world_size
    return not episode[0].secondary or everyone or job.stopped or job.ended


def _root(episode: list[Finding]) -> Finding:
    root, rest = copy_of(episode[0]), episode[1:]
    if root.secondary:
        root.ClearField("rank")
    else:
        infected = [report for report in rest if report.secondary and report.rank != root.rank]
        for via in dict.fromkeys(report.via for report in infected):
            ranks = name_ranks(report.rank for report in infected if report.via == via)
            root.consequences.append(f"the {via or 'all-reduce'} took it to {ranks}")
    own = [report for report in rest if not report.secondary]
    if root.HasField("rows") and not root.whole_batch:
        add_rows(root, [r for r in own if r.step == root.step and r.phase == root.phase])
    alike = {r.rank for r in own if r.phase and (r.phase != "update" or root.phase == "update")}
    if others := alike - {root.rank}:
        root.consequences.append(f"{name_ranks(others)} made one too")
    if unexplained := {r.rank for r in own if not r.phase} - {root.rank}:
        root.consequences.append(f"{name_ranks(unexplained)} had one too")
        if not root.phase:  # Any of them may have got it from another.
            root.ClearField("rank")
    if root.phase != "update" and (spoiled := [r.rank for r in own if r.phase == "update"]):
        root.consequences.append(f"the update then spoiled the weights of {name_ranks(spoiled)}")
    return root
