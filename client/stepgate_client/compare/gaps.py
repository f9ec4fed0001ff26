"""Measure how far apart two tensors are, from their sketches."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stepgate_client.compare.runs import BY_NAME, Item, Piece

SKETCH_ROUNDING = 1e-13
"""A gap below this is the sketch's own rounding."""
_POSITIONS = re.compile(r"where|nonzero|sort|unique|bincount|histc", re.I)
"""These count within a micro-batch, so their results are no part of the whole batch's."""


class Gap(NamedTuple):
    size: float
    """The norm of the difference, over the larger of the two norms."""
    ratio: float = 1.0
    """The multiple of the first tensor that is nearest to the second."""
    residual: float = 0.0
    """The gap that remains after that scaling."""
    same_bits: bool = False
    rank: int | None = None
    """The one rank on which they are this far apart, if the others are much nearer."""
    summed: bool = False
    """Whether pieces of the whole tensor's shape were added up, as those of a loss are."""

    @property
    def is_scaling(self) -> bool:
        return self.ratio > 0 and self.residual < 0.2 * self.size


def gap_between(
    one: Item, other: Item, *, alike: bool, scales: Sequence[float] = (1.0,), mean: bool = True
) -> Gap | None:
    """Return None if they cannot be compared.

    With `alike`, the runs split their batch in the same way. `scales` are factors that `other` may
    have over `one`. Without `mean`, the pieces of a run's micro-batches must add up.
    """
    a, b = one.pieces, other.pieces
    if not a or not b or len({len(piece.shape) for piece in (*a, *b)}) > 1:
        return None
    if alike and [piece[:3] for piece in a] == [piece[:3] for piece in b]:
        found = [_largest(list(zip(a, b, strict=True)), scale) for scale in scales]
    elif len({piece.shape for piece in (*a, *b)}) == 1 and one.role in BY_NAME:
        pairs = [(piece, b[0]) for piece in a[1:]] + [(a[0], piece) for piece in b]
        found = [_largest(pairs, scale) for scale in scales]
    elif one.is_exact and _POSITIONS.search(one.facts.op):
        return None
    else:
        found = [gap for scale in scales for gap in _joined(a, b, scale, mean)]
    return min(found, key=lambda gap: gap.size, default=None)


def _largest(pairs: Sequence[tuple[Piece, Piece]], scale: float) -> Gap:
    gaps = []
    for a, b in pairs:
        norms = math.sqrt(a.squares), math.sqrt(b.squares) / scale
        gap = _gap(a.projections, b.projections / scale, (), norms, a.nan, b.nan)
        gaps.append(gap._replace(rank=max(a.rank, b.rank)))
    largest = max(gaps, key=lambda gap: gap.size)
    ranks = {gap.rank for gap in gaps}
    alone = len(ranks) > 1 and all(
        g.rank == largest.rank or g.size < largest.size / 10 for g in gaps
    )
    same_bits = largest.size == 0 and all(a.checksum == b.checksum for a, b in pairs)
    return largest._replace(same_bits=same_bits, rank=largest.rank if alone else None)


def _joined(a: Sequence[Piece], b: Sequence[Piece], scale: float, mean: bool) -> Iterator[Gap]:
    """Yield a gap for each way in which the pieces of both could make one tensor."""
    shapes = [piece.shape for piece in (*a, *b)]
    cut = [axis for axis, lengths in enumerate(zip(*shapes, strict=True)) if len(set(lengths)) > 1]
    sums = [sum(piece.projections for piece in side) for side in (a, b)]
    nans = [sum(piece.nan for piece in side) for side in (a, b)]
    if cut:
        yield from _concatenated(a, b, sums, cut, scale)
        return
    # They are copies, terms of a sum or terms of a mean; over ranks, micro-batches or both.
    ranks_a, ranks_b = (len({piece.rank for piece in side}) for side in (a, b))
    factors = {1.0, ranks_a / ranks_b}
    if mean:
        factors |= {len(a) / len(b), len(a) / len(b) * ranks_b / ranks_a}
    norm_a, norm_b = (sum(math.sqrt(piece.squares) for piece in side) for side in (a, b))
    for factor in sorted(factors, key=lambda each: each != ranks_a / ranks_b):
        norms, several = (norm_a, norm_b * factor / scale), len(a) + len(b) > 2
        gap = _gap(sums[0], sums[1] * (factor / scale), (), norms, *nans, exact_norms=not several)
        yield gap._replace(summed=several)
    for axis in range(len(shapes[0])) if len(a) > 1 and len(b) > 1 else ():
        yield from _concatenated(a, b, sums, [axis], scale)


def _concatenated(
    a: Sequence[Piece], b: Sequence[Piece], sums: Sequence[Any], cut: Sequence[int], scale: float
) -> Iterator[Gap]:
    """Each run's pieces cover the tensor along the `cut` axes, perhaps several times over."""
    in_a, in_b = (sum(math.prod(p.shape[axis] for axis in cut) for p in side) for side in (a, b))
    covers = ((m, n) for m in _divisors(len(a)) for n in _divisors(len(b)))
    if in_a and in_b and any(in_a * n == in_b * m for m, n in covers):
        factor = in_a / in_b
        squares_a, squares_b = (sum(piece.squares for piece in side) for side in (a, b))
        norms = math.sqrt(squares_a), math.sqrt(squares_b * factor) / scale
        nans = (sum(piece.nan for piece in side) for side in (a, b))
        yield _gap(sums[0], sums[1] * (factor / scale), cut, norms, *nans, exact_norms=False)


def _divisors(count: int) -> list[int]:
    return [each for each in range(1, count + 1) if not count % each]


def _gap(
    a: Any,
    b: Any,
    summed: Collection[int],
    norms: tuple[float, float],
    nan_a: int = 0,
    nan_b: int = 0,
    *,
    exact_norms: bool = True,
) -> Gap:
    index = tuple(0 if axis in summed else slice(1, None) for axis in range(np.ndim(a)))
    x, y = np.ravel(np.asarray(a)[index]), np.ravel(np.asarray(b)[index])
    with np.errstate(all="ignore"):
        xx, yy, xy = (float(p @ q) / len(x) for p, q in ((x, x), (y, y), (x, y)))
        # A sum along an axis can be far larger than the norm, and so can its rounding.
        whole = max(*norms, *(math.sqrt(each) for each in (xx, yy) if summed or not exact_norms))
        ratio = xy / xx if xx else 0.0
        apart, residual = (math.sqrt(float(d @ d) / len(x)) for d in (x - y, x * ratio - y))
    if bool(nan_a) != bool(nan_b):
        return Gap(math.inf, 0.0, math.inf)
    if not 0 < whole < math.inf:
        return Gap(0.0)
    size = apart / whole
    if exact_norms and size > SKETCH_ROUNDING:  # A term's norm is only an estimate.
        size = max(size, min(abs(norms[0] - norms[1]) / whole, 10 * size))
    return Gap(size * (size > SKETCH_ROUNDING), ratio, residual / whole)
