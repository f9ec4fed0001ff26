"""Say which rows of a step are to blame, as far as the evidence tells them apart."""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from stepgate.agent.interface import LiveFrame, MicroBatch
from stepgate.agent.spikes import Spike
from stepgate_common.errors import NoValueError
from stepgate_common.frame import Role
from stepgate_common.history.rows import rows_to_proto
from stepgate_common.inspection.inspector import Inspector
from stepgate_protos.v1.finding_pb2 import Finding

MAX_TRIED = 8
"""How many tensors on a NaN's path are looked at."""
_DEVIATIONS = 9
"""A row stands out if its share is this many median deviations above the median."""


def name_whole(finding: Finding, batches: Sequence[MicroBatch]) -> None:
    """List every row of these micro-batches, if all are known."""
    if batches and all(each.rows for each in batches):
        rows: list[Any] = [row for each in batches for row in each.rows or ()]
        name_rows(finding, rows)
        finding.whole_batch = len(rows) > 1


def name_rows(finding: Finding, rows: Sequence[Any]) -> None:
    finding.rows.CopyFrom(rows_to_proto(list(dict.fromkeys(rows))))


def of_non_finite(
    finding: Finding, batches: Sequence[MicroBatch], frame: LiveFrame, inspector: Inspector | None
) -> None:
    """`inspector` has the ops of the finding's path, if it was traced."""
    if finding.secondary or finding.phase == "update":
        return
    if finding.HasField("micro_batch") and finding.micro_batches == len(batches):
        batches = batches[finding.micro_batch : finding.micro_batch + 1]
    elif not finding.path:
        batches = [each for each in batches if _is_bad(each.loss)] or batches
    rows = batches[0].rows if len(batches) == 1 and batches[0].in_order else None
    places = _bad_places(finding, frame, inspector, len(rows)) if rows and inspector else ()
    if rows and not places and not finding.path:
        places = [place for place, share in enumerate(batches[0].shares) if _is_bad(share)]
    if rows and 0 < len(places) < len(rows):
        name_rows(finding, [rows[place] for place in places])
    else:
        name_whole(finding, batches)


def _is_bad(value: float | None) -> bool:
    return value is not None and not math.isfinite(value)


def _bad_places(
    finding: Finding, frame: LiveFrame, inspector: Inspector, size: int
) -> Sequence[int]:
    """Look at the first tensor on the path that has one entry for each row.

    Later ones say less, since a normalisation spreads a NaN over the batch. One in which two axes
    have the batch's length is used only if no other can be, and then by its first.
    """
    guess: Sequence[int] = ()
    for name, axes in islice(_with_rows(finding.path, inspector, size), MAX_TRIED):
        with suppress(NoValueError):
            if (places := frame.bad_along(name, axes[0])) is None:
                continue
            if len(axes) == 1:
                return places
            guess = guess or places
    return guess


def _with_rows(
    path: Sequence[str], inspector: Inspector, size: int
) -> Iterator[tuple[str, list[int]]]:
    """Yield tensors with the axes that may be the rows'. The last of several holds features."""
    for name in path:
        shape = inspector.stats(name).shape[:]
        axes = [axis for axis, n in enumerate(shape[:-1][:2] or shape) if n == size]
        if axes and _comes_from_rows(inspector, name, size):
            yield name, axes


def _comes_from_rows(inspector: Inspector, name: str, size: int) -> bool:
    """False for what only weights made, and for a vector that may be a sum over the batch."""
    index = inspector.index
    if name.endswith(".grad") or inspector.stats(name).HasField("shard"):
        return False
    seen, pending = {name}, deque([(name, len(inspector.stats(name).shape) == 1)])
    while pending:
        tensor, is_vector = pending.popleft()
        node = index.producer[tensor]
        if node.role is Role.INPUT or (node.role is Role.FORWARD and not node.inputs):
            return True
        for source in node.inputs:
            if source in index.producer and source not in seen:
                shape = inspector.stats(source).shape[:] if is_vector else []
                if shape.count(size) > 1:
                    return False
                seen.add(source)
                pending.append((source, len(shape) == 1))
    return False


def of_spike(finding: Finding, spike: Spike, batches: Sequence[MicroBatch]) -> float | None:
    """Name the rows, or else the micro-batches, that stand out. Return the rows' share."""
    shared = [each for each in batches if each.rows and len(each.shares) == len(each.rows)]
    rows: list[Any] = [row for each in shared for row in each.rows or ()]
    shares = [share for each in shared for share in each.shares]
    count = sum(len(each.rows or ()) for each in batches)
    if places := _outliers(shares, spike, spike.usual / max(count, 1)):
        name_rows(finding, [rows[place] for place in places])
        blamed = {rows[place] for place in places}
        owners = [n for n, each in enumerate(batches) if not blamed.isdisjoint(each.rows or ())]
        if len(owners) == 1:
            finding.micro_batch, finding.micro_batches = owners[0], len(batches)
        return sum(shares[place] for place in places) / max(sum(shares), abs(spike.loss))
    losses = [each.loss for each in batches if each.loss is not None]
    places = (
        _outliers(losses, spike, spike.usual / len(batches))
        if 0 < len(losses) == len(batches)
        else []
    )
    if len(places) == 1:
        finding.micro_batch, finding.micro_batches = places[0], len(batches)
    name_whole(finding, [batches[place] for place in places] or batches)
    return None


def _outliers(shares: Sequence[float], spike: Spike, usual: float) -> list[int]:
    """Return the few places, worst first, that stand out and make most of the rise."""
    if len(shares) < 2 or not math.isfinite(sum(shares)):
        return []
    centre, excess = statistics.median_low(shares), spike.loss - spike.usual
    spread = statistics.median_low(abs(share - centre) for share in shares)
    least = max(
        _DEVIATIONS * spread, abs(usual) / 2, min(spike.noise, excess / len(shares)), excess / 1000
    )
    places = [place for place, share in enumerate(shares) if share - centre > least]
    if sum(shares[place] - centre for place in places) < excess / 2:
        return []
    return sorted(places, key=lambda place: -shares[place])
