"""A loss far above its usual level. Each worker sees its own, and the server adds the layers."""

from stepgate_common.history.layers import distance, ranked_layers
from stepgate_common.transport.messages import copy_of
from stepgate_common.wording import name_ranks
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.history_pb2 import LayerChange
from stepgate_server.core.job import Job
from stepgate_server.rules.facts import Facts
from stepgate_server.rules.registry import Kind, Severity, rule
from stepgate_server.rules.reports import add_rows, reports

KIND = Kind(
    "loss_spike",
    Severity.WARNING,
    "the loss jumps far above its own level and noise",
    blames="the first to jump",
    order=200,
)
AFTERMATH_STEPS = 32
"""A spike's update harms the weights of all ranks, so their spikes just after are its effects."""
MAX_LAYERS = 3
_LEAST_DISTANCE = 0.7


@rule(KIND)
class Spikes:
    def __init__(self) -> None:
        self._layers: dict[tuple[int, int], list[LayerChange]] = {}

    def __call__(self, facts: Facts) -> list[Finding]:
        episodes: list[list[Finding]] = []
        for report in sorted(reports(facts.job, KIND.name), key=lambda r: (r.step, -r.excess)):
            if episodes and report.step <= episodes[-1][0].step + AFTERMATH_STEPS:
                episodes[-1].append(report)
            else:
                episodes.append([report])
        return [self._merged(facts.job, episode) for episode in episodes]

    def _merged(self, job: Job, episode: list[Finding]) -> Finding:
        first, rest = copy_of(episode[0]), episode[1:]
        first.layers.extend(self._moved(job, first.rank, first.step))
        if together := [each for each in rest if each.step == first.step]:
            add_rows(first, together)
            first.consequences.append(
                f"{name_ranks(r.rank for r in together)} jumped in that step too"
            )
        if later := [each for each in rest if each.step > first.step]:
            ranks = name_ranks({each.rank for each in later})
            first.consequences.append(f"the loss of {ranks} jumped from step {later[0].step}")
        return first

    def _moved(self, job: Job, rank: int, step: int) -> list[LayerChange]:
        """The sample may come a step after the report."""
        history = job.workers[rank].history
        if (rank, step) not in self._layers and step in history.layers.by_step:
            changes = (layer.change for layer in ranked_layers(history, step) if layer.change)
            moved = [each for each in changes if distance(each) > _LEAST_DISTANCE]
            self._layers[rank, step] = moved[:MAX_LAYERS]
        return self._layers.get((rank, step), [])
