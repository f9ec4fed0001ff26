"""`optimizer`: how the weights are being updated."""

import math

from stepgate_common.control.capabilities import Capability
from stepgate_common.errors import StepgateError
from stepgate_common.history.layers import FIGURES
from stepgate_common.inspection.display import tidy
from stepgate_protos.v1.history_pb2 import LayerSample, OptimizerSettings, WeightGroup
from stepgate_protos.v1.inspect_pb2 import OptimizerQuery, Query
from stepgate_server.commands.blocks import Block, Row, record, table
from stepgate_server.commands.call import Call
from stepgate_server.commands.parsing import step_among
from stepgate_server.commands.table import ALL, PAGE, RANK, command
from stepgate_server.core.history import History
from stepgate_server.core.recorded import RecordedJob
from stepgate_server.core.worker import State

_OF_THE_STEP = ("learning_rate", "loss_scale", "grad_norm", "clipped_grad_norm")


@command(
    "optimizer",
    "inspection",
    "[step N]",
    options=[RANK, PAGE, ALL],
    examples=["optimizer", "optimizer step 200"],
    words=(0, 2),
)
async def optimizer(call: Call) -> list[Block]:
    """Show the groups of weights, their learning rates, the loss scale, clipping and the state.

    `pt`, `plot` and `set` take a rate's name, and in PyTorch a name such as `fc.weight.exp_avg`.
    """
    job, (step, rest) = call.job(), step_among(call.words)
    if rest:
        raise StepgateError("Usage: optimizer [step N]")
    worker = call.worker(job)
    history, held = worker.history, worker.state is State.HELD
    limit = step if step is not None else worker.status.position.step if held else math.inf
    samples = [history.layer_sample(each) for each in history.layers.before(limit + 1, 1)]
    sample = samples[0] if samples else LayerSample()
    settings, is_fresh = sample.optimizers, False
    if (
        step is None
        and held
        and not isinstance(job, RecordedJob)
        and Capability.HISTORY in worker.offers
    ):
        settings, is_fresh = (await worker.ask(Query(optimizers=OptimizerQuery()))).optimizers, True
    figures = {name: point for name in _OF_THE_STEP if (point := _last(history, name, limit))}
    if not (figures or settings.groups):
        raise StepgateError(
            f"Nothing is known of rank {worker.rank}'s optimizer. `step` first; in "
            "JAX, give its figures to stepgate.log."
        )
    groups = [_group_row(each, None if is_fresh else history, limit) for each in settings.groups]
    shown, more = call.page(groups, 2)
    return [
        record("update", _update(figures, settings, worker.rank), "The last update"),
        table("groups", shown, ["optimizer", "weights", "first", "rate_name", "rate", "settings"]),
        *more,
        _state(sample),
    ]


def _last(history: History, name: str, limit: float) -> tuple[int, float] | None:
    curve = history.curve(name)
    return None if curve is None else curve.last_by(limit)


def _update(figures: dict[str, tuple[int, float]], settings: OptimizerSettings, rank: int) -> Row:
    step = max((step for step, _ in figures.values()), default=None)
    values = {name: tidy(value) for name, (at, value) in figures.items() if at == step}
    return {"step": step, "rank": rank, **values, "clipping": settings.clipping or None}


def _group_row(group: WeightGroup, history: History | None, limit: float) -> Row:
    """A curve has the rate of every step, where a sample may be older."""
    rate = group.rate if group.HasField("rate") else None
    if history is not None and (point := _last(history, group.rate_name, limit)):
        rate = tidy(point[1])
    return {
        "optimizer": group.optimizer,
        "weights": group.weights,
        "first": group.first or None,
        "rate_name": group.rate_name or None,
        "rate": rate,
        "settings": dict(sorted(group.settings.items())),
    }


def _state(sample: LayerSample) -> Block:
    rows = []
    for figure in (each for each in sample.figures if each.name not in FIGURES):
        norms = {name: v for name, v in zip(sample.names, figure.values, strict=False) if not v < 0}
        if norms:
            bad = [name for name, value in norms.items() if not math.isfinite(value)]
            largest = bad[0] if bad else max(norms, key=norms.__getitem__)
            rows.append(
                {
                    "state": figure.name,
                    "tensors": len(norms),
                    "norm": tidy(math.hypot(*norms.values())),
                    "largest": f"{largest}.{figure.name}",
                    "its_norm": tidy(norms[largest]),
                    "bad": bool(bad),
                }
            )
    shards = ", of this rank's shards" * sample.sharded
    title = f"The state after step {sample.step}{shards}" * bool(rows)
    return table("state", rows, ["state", "tensors", "norm", "largest", "its_norm"], title)
