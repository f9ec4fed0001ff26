"""Summaries and findings as words, and as the rows of results and reports. The keys are public."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from stepgate_common.history.rows import ids_of
from stepgate_common.inspection.explain import count_bad
from stepgate_common.inspection.trace import is_bad
from stepgate_common.tensors.stats import COUNTS
from stepgate_common.wording import name_ranks
from stepgate_protos.v1.finding_pb2 import Finding, FrameVariables, RankStack
from stepgate_protos.v1.history_pb2 import LayerChange
from stepgate_protos.v1.tensor_pb2 import TensorStats

MOMENTS = ("min", "max", "mean", "std", "norm")
Row = dict[str, Any]


def value_words(stats: TensorStats) -> str:
    """Say in a few words what a tensor holds."""
    if stats.unavailable:
        return stats.unavailable
    if not stats.count:
        return "empty"
    if stats.count == 1 and is_bad(stats):
        return count_bad(stats).removeprefix("1 ")
    words = [count_bad(stats)] if is_bad(stats) else []
    if stats.HasField("min") and stats.min == stats.max:
        lead = "the rest " if words else "all " * (stats.count > 1)
        words.append(f"{lead}{stats.min + 0:.6g}")  # Adding 0 turns -0 into 0.
    elif stats.HasField("min"):
        words.append(f"{stats.min + 0:.4g} to {stats.max + 0:.4g}, mean {stats.mean:.4g}")
    return ", ".join(words)


def value_and_place(stats: TensorStats) -> str:
    """The same, and how it is spread over ranks if it is."""
    shard = stats.shard
    if not stats.HasField("shard"):
        return value_words(stats)
    if not shard.joined:
        place = f"this rank's {'term' if shard.terms else 'shard'} of {list(shard.shape)}"
        return f"{value_words(stats)} · {place}, {shard.placement}"
    lacking = f", leaving out {shard.unseen:,} on ranks that are not held" * bool(shard.unseen)
    return f"{value_words(stats)} · {shard.placement} on {name_ranks(shard.ranks)}{lacking}"


def summary_line(stats: TensorStats) -> str:
    if stats.unavailable:
        return stats.unavailable
    return f"{stats.dtype}{list(stats.shape)} {value_and_place(stats)}".strip()


def stats_row(stats: TensorStats) -> Row:
    return {
        "name": stats.name,
        "dtype": stats.dtype or None,
        "shape": None if stats.unavailable else list(stats.shape),
        **{name: getattr(stats, name) for name in COUNTS},
        **{name: getattr(stats, name) if stats.HasField("min") else None for name in MOMENTS},
        "unavailable": stats.unavailable or None,
        "placement": stats.shard.placement or None,
        "summary": summary_line(stats),
    }


def finding_row(finding: Finding) -> Row:
    return {
        "kind": finding.kind,
        "rank": finding.rank if finding.HasField("rank") else None,
        "step": finding.step if finding.HasField("step") else None,
        "micro_batch": finding.micro_batch if finding.HasField("micro_batch") else None,
        "micro_batches": finding.micro_batches or None,
        "rows": ids_of(finding.rows) if finding.HasField("rows") else None,
        "rows_omitted": finding.rows.omitted,
        "whole_batch": finding.whole_batch,
        "layers": [change_row(change) for change in finding.layers],
        "skipped": finding.skipped,
        "phase": finding.phase or None,
        "subject": finding.subject or None,
        "op": finding.op or None,
        "file": finding.location.file or None,
        "line": finding.location.line or None,
        "source": finding.location.text or None,
        "message": finding.message,
        "evidence": finding.evidence,
        "fix": finding.fix or None,
        "inputs": [stats_row(stats) for stats in finding.inputs],
        "path": list(finding.path),
        "consequences": list(finding.consequences),
        "warning": finding.warning,
        "attempt": finding.attempt,
        "stacks": [stack_row(stack) for stack in finding.stacks],
        "frames": [_frame_row(frame) for frame in finding.frames],
    }


def _frame_row(frame: FrameVariables) -> Row:
    at = frame.location
    variables = [{"name": v.name, "value": v.value, "bad": v.bad} for v in frame.variables]
    place = {"file": at.file, "line": at.line, "function": at.function, "text": at.text}
    return {**place, "variables": variables}


def change_row(change: LayerChange) -> Row:
    value, usual = tidy(change.value), tidy(change.usual)
    times = f"{value / usual:.3g} times" if usual and math.isfinite(value) else "against"
    words = f"{change.figure.replace('_', ' ')} {value:.3g}, {times} its usual {usual:.3g}"
    figures = {"value": value, "usual": usual, "summary": words}
    return {"name": change.name, "figure": change.figure, **figures}


def tidy(value: float) -> float:
    """Drop the digits that a float32 never had."""
    return float(f"{value:.7g}")


def stack_row(stack: RankStack) -> Row:
    frames = [
        {"file": at.file, "line": at.line, "function": at.function, "text": at.text}
        for at in stack.frames
    ]
    ranks = list(stack.ranks)
    return {"ranks": ranks, "process": stack.process, "calling": stack.calling, "frames": frames}


def strict(data: object) -> Any:
    """Return data that strict JSON can hold: NaN, Inf, complex numbers and bytes become strings."""
    if isinstance(data, str | int) or data is None:
        return data
    if isinstance(data, float):
        return data if math.isfinite(data) else str(data)
    if isinstance(data, bytes):
        return data.decode(errors="backslashreplace")
    if isinstance(data, Mapping):
        return {key: strict(value) for key, value in data.items()}
    if isinstance(data, Sequence):
        return [strict(value) for value in data]
    return str(data)
