"""Conditions on one tensor, such as `max > 10 and not nan`.

A term is true, false, or does not apply (`max` of strings, `change` with nothing before it).
`not` leaves the third alone, so a tensor that a condition cannot judge is never a hit.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from stepgate_common.frame import Array
from stepgate_common.language.lexer import Tokens
from stepgate_common.language.patterns import near_names
from stepgate_common.tensors.arrays import blocks, held_as, is_numeric, plain_dtype, widened
from stepgate_common.tensors.stats import summarise
from stepgate_protos.v1.tensor_pb2 import TensorStats

# Each comparison, and the one that holds when it does not.
_COMPARISONS: dict[str, tuple[Callable[[float, float], bool], str]] = {
    ">": (operator.gt, "<="),
    ">=": (operator.ge, "<"),
    "<": (operator.lt, ">="),
    "<=": (operator.le, ">"),
    "==": (operator.eq, "!="),
    "!=": (operator.ne, "=="),
}
_FLAGS = {"nan": "NaN", "inf": "Inf", "has_inf_or_nan": "NaN or Inf"}
_MEASURES = ("min", "max", "mean", "std", "norm", "zeros", "change")
_TERMS = (*_FLAGS, *_MEASURES, "shape")
_ADVICE = "Write a condition such as: nan or max > 10, zeros > 90%, shape != [32, 10]."


class _Evaluation(NamedTuple):
    holds: bool
    facts: tuple[str, ...]
    """True statements that show why it holds, or why not."""


class _Subject:
    """The tensor under test. Only `change` needs more of it than a summary."""

    def __init__(self, stats: TensorStats, array: Array | None, previous: Array | None) -> None:
        self.stats = stats
        self.array = array
        self.previous = previous
        self.has_numbers = (
            stats.count > 0 and stats.dtype != "bool" and held_as(stats.dtype) is not None
        )

    def measure(self, name: str) -> float:
        """Return one figure, leaving NaN elements out; NaN if there is none."""
        if name == "change":
            return math.nan if self.array is None else _change(self.array, self.previous)
        stats = self.stats
        if name == "zeros":
            return stats.zeros / stats.count
        finite = [float(getattr(stats, name))] if stats.HasField("min") else []
        infinite = [math.inf] * bool(stats.pos_inf) + [-math.inf] * bool(stats.neg_inf)
        if name in ("min", "max"):
            return (min if name == "min" else max)(finite + infinite, default=math.nan)
        if infinite:
            return sum(infinite) if name == "mean" else math.inf
        return finite[0] if finite else math.nan


_Test = Callable[[_Subject], _Evaluation | None]


@dataclass(frozen=True)
class Condition:
    """A parsed condition. It keeps no state, so one can test many tensors."""

    text: str
    needs_previous: bool
    """Whether `test` should be given the tensor's value at the last step."""
    _test: _Test = field(repr=False, compare=False)

    def test(self, array: Array, previous: Array | None = None) -> str | None:
        """Return the hit in words, with the value beside the threshold, or None."""
        before = None if previous is None else np.asarray(previous)
        return self._words(_Subject(summarise("", array), np.asarray(array), before))

    def test_summary(self, stats: TensorStats) -> str | None:
        """The same, for a condition that does not need the previous value."""
        return self._words(_Subject(stats, None, None))

    def _words(self, subject: _Subject) -> str | None:
        with np.errstate(all="ignore"):
            verdict = self._test(subject)
        return " and ".join(dict.fromkeys(verdict.facts)) if verdict and verdict.holds else None


def parse_condition(text: str) -> Condition:
    """Read a condition, or raise ExpressionError."""
    parser = _ConditionParser(text.lower())
    test = parser.parse()
    return Condition(text.strip(), parser.needs_previous, test)


def _has_numbers(array: Array) -> bool:
    return array.size > 0 and is_numeric(array) and array.dtype.kind != "b"


def _change(array: Array, previous: Array | None) -> float:
    if previous is None or previous.shape != array.shape or not _has_numbers(previous):
        return math.nan
    moved = before = 0.0
    compared = False
    for pair in zip(blocks(array), blocks(previous), strict=True):
        # Scaled down by a power of two, so that neither a difference nor a norm overflows.
        new, old = (widened(block) * np.float64(0.5**32) for block in pair)
        usable = np.isfinite(old) & ~np.isnan(new)
        if np.isinf(new[usable]).any():
            return math.inf
        compared = compared or bool(usable.any())
        moved = math.hypot(moved, summarise("", (new - old)[usable]).norm)
        before = math.hypot(before, summarise("", old[usable]).norm)
    if not compared:
        return math.nan
    return moved / before if before else math.inf if moved else 0.0


def _flag(name: str, subject: _Subject) -> _Evaluation | None:
    if not subject.has_numbers:
        return None
    stats = subject.stats
    counts = {"NaN": stats.nan, "Inf": stats.pos_inf + stats.neg_inf}
    found = {kind: count for kind, count in counts.items() if count and kind in _FLAGS[name]}
    facts = tuple(
        f"{count:,} of {stats.count:,} values {'is' if count == 1 else 'are'} {kind}"
        for kind, count in found.items()
    )
    return _Evaluation(bool(facts), facts or (f"no value is {_FLAGS[name]}",))


def _compare(name: str, symbol: str, threshold: float, subject: _Subject) -> _Evaluation | None:
    if not subject.has_numbers or math.isnan(value := subject.measure(name)):
        return None
    if name in ("min", "max") and value == _as_element(threshold, subject.stats.dtype):
        value = threshold
    compare, opposite = _COMPARISONS[symbol]
    holds = compare(value, threshold)
    scale, unit = (100, "%") if name == "zeros" else (1, "")
    limit = f"{threshold * scale:.15g}"
    for digits in (6, 9, 17):  # As many as it takes to tell the value from the threshold.
        shown = f"{value * scale:.{digits}g}"
        if compare(float(shown), float(limit)) == holds:
            break
    fact = f"{name} = {shown}{unit} {symbol if holds else opposite} {limit}{unit}"
    return _Evaluation(holds, (fact,))


def _as_element(number: float, dtype: str) -> float:
    """Round a threshold as float32 does, so that a stored 0.1 is not greater than 0.1."""
    if (element := held_as(dtype)) is None or plain_dtype(element).kind != "f":
        return number
    rounded = float(np.array(number).astype(element))
    return rounded if math.isclose(rounded, number, rel_tol=1e-6) else number


def _shape(wanted: list[int | None], equal: bool, subject: _Subject) -> _Evaluation:
    shape = list(subject.stats.shard.shape or subject.stats.shape)
    same = len(shape) == len(wanted) and all(
        want in (None, length) for want, length in zip(wanted, shape, strict=True)
    )
    return _Evaluation(same == equal, (f"shape = {shape} {'==' if same else '!='} {wanted}",))


def _negated(test: _Test, subject: _Subject) -> _Evaluation | None:
    verdict = test(subject)
    return None if verdict is None else _Evaluation(not verdict.holds, verdict.facts)


def _joined(deciding: bool, tests: list[_Test], subject: _Subject) -> _Evaluation | None:
    """Stop at the first deciding verdict: a true one for `or`, a false one for `and`."""
    facts: list[str] = []
    applies = True
    for test in tests:
        verdict = test(subject)
        if verdict is None:
            applies = False
        elif verdict.holds == deciding:
            return verdict
        else:
            facts += verdict.facts
    return _Evaluation(not deciding, tuple(facts)) if applies else None


class _ConditionParser:
    def __init__(self, text: str) -> None:
        self._tokens = Tokens(text, _ADVICE)
        self.needs_previous = False

    def parse(self) -> _Test:
        test = self._either()
        if self._tokens.peek().kind != "end":
            raise self._tokens.unexpected("'and' or 'or'")
        return test

    def _either(self) -> _Test:
        tests = [self._both()]
        while self._tokens.accept("or", "||", "|"):
            tests.append(self._both())
        return partial(_joined, True, tests)

    def _both(self) -> _Test:
        tests = [self._factor()]
        while self._tokens.accept("and", "&&", "&"):
            tests.append(self._factor())
        return partial(_joined, False, tests)

    def _factor(self) -> _Test:
        with self._tokens.nested():
            if self._tokens.accept("not", "!", "~"):
                return partial(_negated, self._factor())
            if self._tokens.accept("("):
                test = self._either()
                self._tokens.expect(")")
                return test
            return self._term()

    def _term(self) -> _Test:
        name = self._tokens.peek().text
        if not self._tokens.accept(*_TERMS):
            near = near_names(name, _TERMS, limit=1)
            advice = f"Did you mean {near[0]}?" if near else f"The terms are {', '.join(_TERMS)}."
            raise self._tokens.unexpected("a term", advice)
        if name in _FLAGS:
            return partial(_flag, name)
        if name == "shape":
            equal = self._comparison("==", "!=") == "=="
            return partial(_shape, self._lengths(), equal)
        self.needs_previous |= name == "change"
        return partial(_compare, name, self._comparison(*_COMPARISONS), self._threshold(name))

    def _comparison(self, *allowed: str) -> str:
        symbol = self._tokens.peek().text
        if not self._tokens.accept("=", *allowed):
            raise self._tokens.unexpected("one of " + " ".join(allowed))
        return "==" if symbol == "=" else symbol

    def _threshold(self, name: str) -> float:
        tokens = self._tokens
        sign = tokens.take().text if tokens.peek().text in ("-", "+") else ""
        if tokens.peek().kind != "number" and tokens.peek().text != "inf":
            raise tokens.unexpected("a number")
        number = float(sign + tokens.take().text)
        if name in ("zeros", "change") and tokens.accept("%"):
            # In decimal, so that 7% is the same float as 7 of 100.
            number = float(f"{number / 100:.15g}")
        if name == "zeros" and not 0 <= number <= 1:
            raise tokens.error("zeros is a share of the elements", "Write it as 90% or as 0.9.")
        return number

    def _lengths(self) -> list[int | None]:
        tokens = self._tokens
        closer = ")" if tokens.peek().text == "(" else "]"
        tokens.expect("(" if closer == ")" else "[")
        lengths: list[int | None] = []
        while not tokens.accept(closer):
            if tokens.accept("none", "?", "*"):
                lengths.append(None)
            elif tokens.peek().kind == "number" and tokens.peek().text.isdigit():
                lengths.append(int(tokens.take().text))
            else:
                raise tokens.unexpected("a length, or None for any length")
            if not tokens.accept(","):
                tokens.expect(closer)
                break
        return lengths
