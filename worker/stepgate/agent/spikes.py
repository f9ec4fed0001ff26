"""Tell a spike of the loss from its noise, at a cost that is the same in every step."""

import math
from collections import deque
from typing import NamedTuple

FEWEST_STEPS = 20
SETTLED_STEPS = 256
"""With fewer behind it, the largest rise so far says less, and a spike must be larger."""
BLOCK_STEPS, RECENT_BLOCKS, ALL_BLOCKS = 32, 2, 32
DELAY = 4
"""The latest steps are no part of what is usual, so that a climb over a few steps counts."""
EPISODE_STEPS = 32
"""A spike's aftermath lasts this long. A loss that is still high then is the new level."""

_SMOOTHING = 1 / 8
_OVER_ALL_NOISE = 4
_OVER_RECENT_NOISE, _OVER_RECENT_NOISE_NEAR_ZERO = 8, 30
_OF_LEVEL, _OF_FALL, _OF_FALL_NEAR_ZERO = 0.5, 0.1, 0.25
_NEAR_ZERO = 0.1
_OVER_RECORD = 1.5


class Spike(NamedTuple):
    loss: float
    usual: float
    noise: float
    """The largest rise of the recent steps."""


class SpikeDetector:
    """A spike is far above the usual loss by three measures: its noise, its level, and its fall.

    No ratio to the level alone is used, since a loss may be near zero or below it. Near zero one
    hard example makes a large ratio, so there a rise must be a good part of the whole fall.
    """

    def __init__(self) -> None:
        self.bound = math.inf
        """No loss at or below this is a spike."""
        self._waiting: deque[float] = deque()
        self._usual = self._last = self._highest = self._top_level = -math.inf
        self._rises: deque[float] = deque([0.0], maxlen=ALL_BLOCKS)
        """The largest rise in each block of steps."""
        self._count = self._episode = 0
        self._noise = 0.0

    def add(self, loss: float) -> Spike | None:
        """Take a step's loss. Return the spike that begins with it."""
        if not math.isfinite(loss):
            return None
        high = loss > self.bound
        if self._episode:
            self._episode -= 1
            if not self._episode and high:
                self._waiting.clear()
                self._usual = self._last = loss
            elif high:
                return None
        elif high:
            self._episode = EPISODE_STEPS
            return Spike(loss, self._usual, self._noise)
        self._waiting.append(loss)
        if len(self._waiting) > DELAY:
            self._learn(self._waiting.popleft())
        if high:
            self._set_bound()
        return None

    def _learn(self, loss: float) -> None:
        if not self._count:
            self._usual = self._last = loss
        rise = loss - min(self._usual, self._last)
        self._usual += (loss - self._usual) * _SMOOTHING
        self._last, self._count = loss, self._count + 1
        if not self._count % BLOCK_STEPS:
            self._rises.append(0.0)
        if rise > self._rises[-1] or not self._count % DELAY:
            self._rises[-1] = max(self._rises[-1], rise)
            self._highest = max(self._highest, loss, *self._waiting)
            self._top_level = max(self._top_level, self._usual)
            self._set_bound()

    def _set_bound(self) -> None:
        if self._count + DELAY < FEWEST_STEPS:
            return
        usual, rises = self._usual, list(self._rises)
        self._noise, fall = max(rises[-RECENT_BLOCKS - 1 :]), max(0.0, self._top_level - usual)
        near_zero = abs(usual) < _NEAR_ZERO * fall
        caution = math.sqrt(max(1.0, SETTLED_STEPS / self._count))
        over_recent = _OVER_RECENT_NOISE_NEAR_ZERO if near_zero else _OVER_RECENT_NOISE
        excess = max(
            _OVER_ALL_NOISE * caution * max(rises),
            _OF_LEVEL * abs(usual),
            (_OF_FALL_NEAR_ZERO if near_zero else _OF_FALL) * fall,
            min(over_recent * self._noise, _OVER_RECORD * (self._highest - usual)),
        )
        # A loss that has only ever been 0, as before a term's weight is raised, has no scale.
        self.bound = usual + excess if excess else math.inf
