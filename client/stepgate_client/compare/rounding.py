"""How large a gap rounding alone explains: by the type, the op, and the gaps of its inputs."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from stepgate_client.compare.runs import BACKWARD, GRADIENT, INPUT, VARIABLES, Item

NARROW = 1e-4
"""A type whose epsilon is over this, such as bfloat16, sums in a wider one and rounds once."""
DRIFT = 3
FLIPPED = 0.5
"""How far a rounding can move the result of an op with a jump in it, such as a comparison."""
UNSEEN_BACKWARD = 3e-3
"""The gap that such a jump is taken to leave in gradients, where the ops were not seen."""

_DIFFERENCES = re.compile(r"^(r?sub|add|mean|log$|var|std|cat$)|loss|entropy|kl_div", re.I)
_SUMS = re.compile(r"^(sum|dot|trace|cumsum)", re.I)
_EXPONENTIALS = re.compile(r"softmax|exp|sigmoid|^(sin|cos|tan)$|entropy|polar", re.I)
_JUMPS_BACKWARD = re.compile(
    r"relu|threshold|max(?!_)|max_?pool|min|clamp|abs|hard|topk|sort|where|l1|margin", re.I
)
_JUMPS = re.compile(r"^(sign|round|floor|ceil|trunc|frac|remainder|fmod)|quantize", re.I)
_PRODUCTS = re.compile(r"mm|matmul|mul|div|conv|linear|embedding", re.I)


class Rounding(NamedTuple):
    """The rounding of one type."""

    usual: float
    """The gap that one op leaves between two runs."""
    margin: float
    """How many times the expected gap is still rounding."""
    slight: float
    """A gap below this comes from a changed constant or formula, not from another quantity."""


def rounding_of(epsilon: float) -> Rounding:
    if epsilon > NARROW:
        return Rounding(0.4 * epsilon, 4, 0.3)
    return Rounding(max(1.6 * epsilon, 1e-13), 10, 0.05)


class Expectation(NamedTuple):
    gap: float
    """What is likely, which is handed on where the op's result could not be compared."""
    limit: float
    """The most that rounding explains."""
    plain: float
    plain_limit: float
    """The same two, if the op magnified nothing. A difference that came in is followed by these."""


def expect(
    item: Item, epsilon: float, given: Sequence[tuple[Item, float]], *, tainted: bool
) -> Expectation:
    """`given` has what the op read, each with its gap. It is `tainted` if one of them differs."""
    usual, margin, _ = rounding_of(epsilon)
    backward, op = item.role in (BACKWARD, GRADIENT), item.facts.op
    usual *= (2 if epsilon > NARROW else 6) if backward else 1  # Its sums run over the batch.
    # Weights that have drifted apart err alike in every row, which adds up where rounding does not.
    given = [(each, gap * (DRIFT if each.role in VARIABLES else 1)) for each, gap in given]
    inherited = max((gap for _, gap in given), default=0.0)
    if item.is_exact and not inherited and all(each.is_exact for each, _ in given):
        return Expectation(0.0, 0.0, 0.0, 0.0)
    if item.facts.opaque:  # One weight of pure noise, as a key's bias is, must not hide a fault.
        weights = sorted(gap for each, gap in given if each.role in VARIABLES)
        others = [gap for each, gap in given if each.role not in VARIABLES]
        inherited = max(others + weights[len(weights) // 2 :][:1], default=0.0)
        usual *= 2 if epsilon > NARROW else 5
    plain = gap = math.hypot(inherited, usual)
    if item.facts.opaque:
        gap = max(3 * plain, UNSEEN_BACKWARD * backward)
    elif item.role != INPUT:
        gap = _magnified(item, given, plain, usual)
    limit = margin * gap
    exact = item.is_exact and item.role != INPUT
    jumps = _JUMPS_BACKWARD.search(op.replace("oftmax", "")) if backward else _JUMPS.search(op)
    if (jumps or exact) and given and not tainted:
        flipped = 0.5 / math.sqrt(item.size or 1) + math.sqrt(plain)
        gap, limit = max(gap, min(flipped, 0.02)), max(limit, FLIPPED * (1 + exact))
    ceiling = max(plain, min(10 * math.sqrt(epsilon), 0.05), 0.02 * bool(jumps or exact))
    return Expectation(min(gap, ceiling), limit, plain, margin * plain)


def _magnified(
    item: Item, given: Sequence[tuple[Item, float]], plain: float, usual: float
) -> float:
    """Where terms cancel, their rounding stays. An exponential makes an error a relative one."""
    op, own = item.facts.op, item.rms
    floats = [(each, math.hypot(gap, usual)) for each, gap in given if each.facts.epsilon]
    largest = max((each.rms for each, _ in floats if each.role not in VARIABLES), default=0.0)
    gain = max(1.0, largest) ** 2 if "attention" in op.lower() else 1.0
    gain = max(1.0, largest) if _EXPONENTIALS.search(op) else gain
    terms: list[float] = []
    if item.role == BACKWARD and (item.axes <= 1 or not _PRODUCTS.search(op)):
        floats = [(each, gap) for each, gap in floats if each.role == BACKWARD]
        terms = [
            gap * each.rms * math.sqrt(max(1, each.size / item.size))
            for each, gap in floats
            if item.size and each.size > 1
        ]
    elif item.role != BACKWARD and _SUMS.search(op) and item.size:
        terms = [gap * each.rms * math.sqrt(each.size / item.size) for each, gap in floats]
    elif item.role != BACKWARD and _DIFFERENCES.search(op):
        terms = [gap * each.rms for each, gap in floats]
    cancelled = max(terms, default=0.0) / own if own else 0.0
    if op.lower() == "add" and own and len(floats) == len(given) and len(terms) > 1:
        return math.hypot(cancelled, usual)  # A small term brings little of its error along.
    return max(plain * gain, cancelled)
