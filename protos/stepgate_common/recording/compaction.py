"""Make a rank's step summaries fewer, with no loss; or smaller, by thinning."""

from collections.abc import Collection, Iterable

from stepgate_common.history.run import RunRecord
from stepgate_protos.v1.history_pb2 import Curve
from stepgate_protos.v1.worker_pb2 import Summary

_MOST_POINTS = 16_384
_BYTES_PER_POINT = 256
"""Of a rank's allowance: it has some ten curves, and details beside them."""


def joined(summaries: Iterable[Summary]) -> Summary:
    """Return one that holds the same. A reader's time goes with their number."""
    whole, curves = Summary(), dict[tuple[str, str], Curve]()
    for summary in summaries:
        for curve in summary.curves:
            if not curve.steps:
                curve.steps.extend(summary.steps)
            curves.setdefault((curve.name, curve.statistic), Curve()).MergeFrom(curve)
        summary.ClearField("curves")
        whole.MergeFrom(summary)
    whole.curves.extend(curves.values())
    return whole


def thinned(summaries: Iterable[Summary], allowance: int, marks: Collection[int]) -> Summary:
    """Return one of about `allowance` bytes at most, with detail around the marked steps."""
    record = RunRecord(min(_MOST_POINTS, allowance // _BYTES_PER_POINT), allowance // 4, marks)
    for summary in summaries:
        record.add(summary)
    return record.as_summary()
