"""The health checks. They know no framework: only the roles of a frame's ops, and the loss.

Each returns what it found, in words, or None. Those on gradients and activations have the frame
replay the step, so they are slow, and run only while their breakpoint is set.
"""

import math
import re
import statistics
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from stepgate.agent.interface import UNKNOWN, LiveFrame
from stepgate_common.control.checks import CHECKS, read_threshold
from stepgate_common.control.triggers import summaries_of, values_of
from stepgate_common.errors import NoValueError, StepgateError
from stepgate_common.frame import Array, Node, Role
from stepgate_common.language.breakpoints import figure_test
from stepgate_common.tensors.stats import summarise
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.tensor_pb2 import TensorStats

RECENT_LOSSES, FEWEST_LOSSES = 50, 10
NEW_LOW = 0.01
"""By what share the smoothed loss must beat its lowest so far."""
NEAR_LIMIT = 0.01
"""Within this share of its range from an end, a squashing function passes on almost no gradient."""
MAX_WEIGHTS, SAMPLED_ELEMENTS = 1000, 4096
_RANGES = {"sigmoid": (0.0, 1.0), "logistic": (0.0, 1.0), "tanh": (-1.0, 1.0)}
_GRADIENT_ROLES = (Role.BACKWARD, Role.COLLECTIVE)

Hit = tuple[str, Node | None]
Stops = list[tuple[pb.Stop, Node | None]]


class _StepFigures:
    """What the checks look at. Nothing is computed until one of them needs it."""

    def __init__(self, frame: LiveFrame, loss: float, figures: Mapping[str, float]) -> None:
        self.frame = frame
        self.loss = loss
        self.figures = figures

    @cached_property
    def nodes(self) -> list[Node]:
        return [node for node in self.frame.nodes() if node.has_value]

    @cached_property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        variables = [node for node in self.nodes if node.role is Role.VARIABLE]
        return {s.name: _shape(s) for node in variables for s in summaries_of(self.frame, node)}

    @cached_property
    def gradients(self) -> list[tuple[float, str, Node, int]]:
        """Each weight's gradient, as its norm, name, op and number of axes.

        They are the tensors, shaped like a variable, in which the backward pass ends.
        """
        backward = [node for node in self.nodes if node.role in _GRADIENT_ROLES]
        passed_on = {name for node in backward for name in node.inputs}
        shapes = set(self.weight_shapes.values())
        found = []
        for node in backward:
            if any(output.name not in passed_on for output in node.outputs):
                for stats in summaries_of(self.frame, node):
                    ends = stats.name not in passed_on and _shape(stats) in shapes
                    if ends and stats.HasField("norm") and not stats.nan:
                        norm = math.inf if stats.pos_inf or stats.neg_inf else stats.norm
                        found.append((norm, stats.name, node, len(_shape(stats))))
        return found

    def activations(self, kinds: Sequence[str]) -> Iterator[tuple[Node, str, str, Array]]:
        for node in self.nodes:
            kind = re.sub(r"[^a-z]", "", node.type.lower())
            if node.role is Role.FORWARD and kind in kinds:
                for output, value in values_of(self.frame, node):
                    if value.size:
                        yield node, kind, output.name, value


def _shape(stats: TensorStats) -> tuple[int, ...]:
    return tuple(stats.shard.shape or stats.shape)


class _HealthCheck:
    def __init__(self, threshold: float) -> None:
        self.threshold = threshold

    def before_update(self, step: _StepFigures) -> Hit | None:
        return None

    def after_update(self, frame: LiveFrame) -> Hit | None:
        return None


class _Vanishing(_HealthCheck):
    def before_update(self, step: _StepFigures) -> Hit | None:
        # A bias in front of a normalisation has no gradient by design.
        judged = [each for each in step.gradients if each[3] > 1] or step.gradients
        if not judged:
            return None
        norm, name, node, _ = min(judged, key=lambda each: each[0])
        words = f"{name} has norm {norm:.4g} < {self.threshold:.4g}"
        return (words, node) if norm < self.threshold else None


class _Exploding(_HealthCheck):
    def before_update(self, step: _StepFigures) -> Hit | None:
        if not step.gradients:
            return None
        norm, name, node, _ = max(step.gradients, key=lambda each: each[0])
        words = f"{name} has norm {norm:.4g} > {self.threshold:.4g}"
        return (words, node) if norm > self.threshold else None


class _Dead(_HealthCheck):
    def before_update(self, step: _StepFigures) -> Hit | None:
        for node, _, name, value in step.activations(["relu"]):
            share = float(np.mean(np.all(np.atleast_2d(value == 0), axis=0)))
            if share > self.threshold:
                return f"{name} has {share:.1%} dead units > {100 * self.threshold:.4g}%", node
        return None


class _Saturated(_HealthCheck):
    def before_update(self, step: _StepFigures) -> Hit | None:
        for node, kind, name, value in step.activations(list(_RANGES)):
            low, high = _RANGES[kind]
            margin, plain = NEAR_LIMIT * (high - low), value.astype(np.float32)
            share = float(np.mean((plain <= low + margin) | (plain >= high - margin)))
            if share > self.threshold:
                return f"{name} has {share:.1%} at its limits > {100 * self.threshold:.4g}%", node
        return None


class _UpdateRatio(_HealthCheck):
    """Judges a sample of each matrix. A bias starts at 0, so any update is large beside it."""

    def __init__(self, threshold: float) -> None:
        super().__init__(threshold)
        self._names: list[str] = []
        self._before: dict[str, Array] = {}
        self._last: dict[str, Array] = {}

    def before_update(self, step: _StepFigures) -> Hit | None:
        if not self._names:
            names = list(step.frame.weight_names())
            matrices = [name for name in names if len(step.weight_shapes.get(name, ())) > 1]
            self._names = (matrices or names)[:MAX_WEIGHTS]
        self._before = self._sample(step.frame)
        return None

    def after_update(self, frame: LiveFrame) -> Hit | None:
        before, last, now = self._before, self._last, self._sample(frame)
        self._before, self._last = {}, now
        ratios = []
        for name, new in now.items():
            old = before.get(name)
            if old is None or np.array_equal(old, new):  # A compiled step is seen only afterwards.
                old = last.get(name)
            if old is not None and old.shape == new.shape and (size := _norm(old)) > 0:
                ratios.append((_norm(new - old) / size, name))
        ratio, name = max(ratios, default=(0.0, ""))
        words = f"{name} moved by {ratio:.4g} of its norm > {self.threshold:.4g}"
        return (words, None) if ratio > self.threshold else None

    def _sample(self, frame: LiveFrame) -> dict[str, Array]:
        found, present = {}, set(frame.weight_names())
        for name in filter(present.__contains__, self._names):
            with suppress(NoValueError):
                found[name] = frame.sample_weight(name, SAMPLED_ELEMENTS).real.astype(np.float64)
        return found


def _norm(values: Array) -> float:
    return summarise("", values).norm


class _OverMedian(_HealthCheck):
    def __init__(self, threshold: float) -> None:
        super().__init__(threshold)
        self._recent: deque[float] = deque(maxlen=RECENT_LOSSES)

    def before_update(self, step: _StepFigures) -> Hit | None:
        if not math.isfinite(step.loss):
            return None
        usual = statistics.median(self._recent) if len(self._recent) >= FEWEST_LOSSES else 0
        self._recent.append(step.loss)
        # Written so that it also holds for a loss below 0.
        if not usual or (times := 1 + (step.loss - usual) / abs(usual)) <= self.threshold:
            return None
        return (
            f"the loss {step.loss:.4g} is {times:.4g} times its median of {usual:.4g} "
            f"> {self.threshold:.4g}"
        ), None


class _NotFalling(_HealthCheck):
    def __init__(self, threshold: float) -> None:
        super().__init__(threshold)
        self._recent: deque[float] = deque(maxlen=max(1, min(RECENT_LOSSES, int(threshold / 4))))
        self._lowest = math.inf
        self._steps = 0

    def before_update(self, step: _StepFigures) -> Hit | None:
        if not math.isfinite(step.loss):
            return None
        self._recent.append(step.loss)
        if len(self._recent) != self._recent.maxlen:
            return None
        smoothed = sum(loss / len(self._recent) for loss in self._recent)
        self._steps += 1
        if smoothed + NEW_LOW * abs(smoothed) < self._lowest:
            self._lowest, self._steps = smoothed, 0
        if self._steps < self.threshold:
            return None
        steps, self._steps = self._steps, 0
        return (
            f"no new low for {steps} steps >= {self.threshold:.4g}: the smoothed loss is "
            f"{smoothed:.4g}, and was {self._lowest:.4g}"
        ), None


class _FigureTest(_HealthCheck):
    """Such as `grad_norm > 100`. A step that a scaler drops has no gradient norm, so it waits."""

    def __init__(self, name: str, condition: str) -> None:
        self._name, self._condition, self._test = name, condition, figure_test(condition)
        self._missed = 0

    def before_update(self, step: _StepFigures) -> Hit | None:
        value = step.loss if self._name == "loss" else step.figures.get(self._name, UNKNOWN)
        self._missed = self._missed + 1 if value is UNKNOWN else 0
        if self._missed > RECENT_LOSSES:
            raise StepgateError(f"no {self._name} was seen in the last {RECENT_LOSSES} steps")
        return (f"{value:.6g} {self._condition}", None) if self._test(value) else None


_KINDS: dict[str, type[_HealthCheck]] = {
    "vanishing_gradients": _Vanishing,
    "exploding_gradients": _Exploding,
    "dead_activations": _Dead,
    "saturated_activations": _Saturated,
    "update_ratio": _UpdateRatio,
    "loss_spike": _OverMedian,
    "loss_not_falling": _NotFalling,
}


class Health:
    """The checks that a directive asks for. One that stays set keeps its history."""

    def __init__(self) -> None:
        self.checks: dict[tuple[int, str, str], _HealthCheck] = {}

    def follow(self, directive: pb.Directive) -> None:
        wanted = [
            (each.id, each.check or each.figure, each.condition)
            for each in directive.breakpoints
            if each.check in CHECKS or each.figure
        ]
        self.checks = {key: self.checks.get(key) or _new_check(*key[1:]) for key in wanted}

    def before_update(self, frame: LiveFrame, loss: float, figures: Mapping[str, float]) -> Stops:
        step = _StepFigures(frame, loss, figures)
        return self._hits(lambda check: check.before_update(step))

    def after_update(self, frame: LiveFrame) -> Stops:
        return self._hits(lambda check: check.after_update(frame))

    def _hits(self, test: Callable[[_HealthCheck], Hit | None]) -> Stops:
        """Every check is run, so that none misses a step of its history."""
        hits = []
        for key, check in list(self.checks.items()):
            try:
                with np.errstate(all="ignore"):
                    hit = test(check)
            except StepgateError as error:
                # Silence would pass for health, so it stops once to say that it is blind.
                hit, self.checks[key] = (
                    (f"it cannot be tested here: {error}", None),
                    _HealthCheck(0),
                )
            if hit:
                detail = f"{key[1]}: {hit[0]}"
                stop = pb.Stop(reason=pb.REASON_BREAKPOINT, breakpoint=key[0], detail=detail)
                hits.append((stop, hit[1]))
        return hits


def _new_check(name: str, text: str) -> _HealthCheck:
    return _KINDS[name](read_threshold(name, text)) if name in CHECKS else _FigureTest(name, text)
