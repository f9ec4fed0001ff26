"""What a script's first steps show of its calls, so that later ones pay only for what they need."""

import random
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from stepgate.adapters.torch.devices import random_state, set_random_state
from stepgate.adapters.torch.sites import script_names
from stepgate.adapters.torch.tensors import rebuilt

LEARNING_STEPS = 2
LEARNING_BYTES, MAX_COPIED_BYTES = 2**24, 2**28
MAX_SITES = 50_000

_RANDOM_WORDS = (
    "rand", "drop", "normal", "uniform", "bernoulli", "multinomial", "poisson", "gumbel", "rrelu",
    "exponential", "gamma", "dirichlet", "binomial", "cauchy", "geometric", "attention",
    "_rnn", "_lstm",
)  # fmt: skip
_draws: dict[str, bool] = {}


class RandomState(NamedTuple):
    """The generators that a call may draw from."""

    devices: list[Tensor]
    python: Any = None
    numpy: Any = None

    @classmethod
    def now(cls, *, everything: bool) -> "RandomState":
        if everything:
            return cls(random_state(), random.getstate(), np.random.get_state(legacy=False))
        return cls(random_state())

    def restore(self) -> None:
        set_random_state(self.devices)
        if self.python is not None:
            random.setstate(self.python)
            np.random.set_state(self.numpy)


def draws_numbers(func: Any) -> bool:
    """Whether a torch function may use a random generator."""
    name = getattr(func, "__name__", "")
    if (found := _draws.get(name)) is None:
        found = _draws[name] = any(word in name for word in _RANDOM_WORDS)
    return found


class CallSites:
    """Call sites go by their code and the offset in it."""

    def __init__(self) -> None:
        self.learning = LEARNING_STEPS
        """For how many more steps every small input is copied, and every generator noted."""
        self.has_peers = False
        self._draws_in_python = False
        self._changed: dict[Any, bool] = {}
        self._names: dict[tuple[int, int, int], tuple[tuple[str, ...], Any]] = {}

    def step_done(self) -> None:
        self.learning = max(0, self.learning - 1)

    def random_state(self) -> RandomState:
        return RandomState.now(everything=self._draws_in_python or bool(self.learning))

    def call_done(self, before: RandomState) -> None:
        if self.learning and before.python is not None and not self._draws_in_python:
            numpy = repr(np.random.get_state(legacy=False))
            self._draws_in_python = (random.getstate(), numpy) != (
                before.python,
                repr(before.numpy),
            )

    def copy_limit(self, site: Any) -> int:
        """A call's input is copied while the tape is this small, lest the script change it."""
        if self._changed and self._changed.get(site):
            return MAX_COPIED_BYTES
        return LEARNING_BYTES if self.learning else 0

    def is_news(self, site: Any) -> bool:
        return site not in self._changed and len(self._changed) < MAX_SITES

    def input_changed(self, site: Any, *, needed: bool) -> None:
        self._changed[site] = needed

    def names(self, site: Any, arguments: Any, count: int, caller: FrameType) -> tuple[str, ...]:
        """Return the script's names for a call's tensors, as they were at its first call."""
        key = id(site[0]), site[1], count
        if (found := self._names.get(key)) is None:
            if len(self._names) >= MAX_SITES:
                self._names.clear()
            # Every loop over a tensor has the same site, inside PyTorch.
            frame = None if caller.f_code.co_name == "__iter__" else caller
            found = self._names[key] = script_names(tensor_arguments(arguments), frame), site
        return found[0]


def tensor_arguments(arguments: Any) -> list[Tensor]:
    """Return a call's tensors, in the order in which the tape notes them."""
    found: list[Tensor] = []
    rebuilt(arguments, lambda value: found.append(value) if isinstance(value, Tensor) else None, 8)
    return found
