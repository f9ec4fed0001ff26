"""The history's side of a step: its figures, its rows, a sample of the layers, and any spike."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import perf_counter

import psutil

from stepgate.agent.interface import LayerProbe, LiveFrame, MicroBatch, Sentinels
from stepgate.agent.layers import FrameProbe
from stepgate.agent.outbox import Outbox
from stepgate.agent.script_values import told
from stepgate.agent.spikes import Spike, SpikeDetector

LAYERS_TIME_SHARE = 0.005
LAYERS_BYTES_PER_STEP = 256
MIN_STRIDE, MAX_STRIDE = 8, 4096
MEMORY_SECONDS = 0.05
"""Memory is read after each step, unless it was read this short a time ago."""
SLOW_STEP_SECONDS = 0.02
"""In a step this long, it costs next to nothing to work out each row's share of the loss."""

_ALWAYS_OURS = ("loss", "step_time", "load_time", "host_memory", "skipped")
_PAUSE_AFTER_FALSE_ALARM = 16


class StepHistory:
    """For the training thread. On a device, what it asks for comes with the next step's sync."""

    def __init__(self, outbox: Outbox) -> None:
        self.figures: dict[str, float] = {}
        """Those of the step in progress."""
        self._outbox = outbox
        self._spikes = SpikeDetector()
        self._probe: LayerProbe | None = None
        self._awaited: tuple[int, LayerProbe] | None = None
        self._due, self._slow, self._after_nan = True, False, False
        self._pause = 0
        self._logged_rate: float | None = None
        self._cost = self._step_seconds = self._memory_at = 0.0
        self._stride = MIN_STRIDE
        self._own = set(_ALWAYS_OURS)
        self._process = psutil.Process()

    def is_unusual(self, loss: float) -> bool:
        return not loss <= self._spikes.bound and not self._after_nan

    def wants_shares(self, loss: float) -> bool:
        return self._slow or self.is_unusual(loss)

    def wants_layers(self, loss: float | None) -> bool:
        return self._due or (loss is not None and not self._pause and self.is_unusual(loss))

    def before_update(self, frame: LiveFrame, sentinels: Sentinels, *, stopping: bool) -> None:
        """It follows the step's sync, and comes once for each optimizer."""
        self.figures = frame.figures()
        if self._awaited is not None:
            self._collect(wait=False)
        if told.logged:
            self.take_logged(wait=True)
        loss = math.nan if sentinels.bad else sentinels.known_loss
        if self._probe is not None or stopping or self.wants_layers(loss):
            began = perf_counter()
            self._probe = self._probe or frame.probe_layers() or FrameProbe(frame)
            self._probe.before_update(applied=sentinels.applied)
            self._cost += perf_counter() - began

    def step_done(
        self,
        frame: LiveFrame,
        step: int,
        steps_done: int,
        times: tuple[float, float],
        sentinels: Sentinels,
    ) -> tuple[Spike, Sequence[MicroBatch]] | None:
        """`times` are the step's seconds and its loading's. Return a spike that begins here."""
        figures, self.figures, now = self.figures, {}, perf_counter()
        if now - self._memory_at >= MEMORY_SECONDS:
            self._memory_at, figures = now, {**figures, **frame.device_memory()}
            with suppress(psutil.Error, OSError):
                figures["host_memory"] = self._process.memory_info().rss / 2**20
            self._own.update(figures)
        if batches := frame.batches():
            self._outbox.add_batch(step, batches)
        told.rows = None
        self._outbox.add_step(step, *times, sentinels.known_loss, figures)
        spike = None if sentinels.bad else self._spikes.add(sentinels.loss)
        self._after_nan, self._pause = bool(sentinels.bad), max(0, self._pause - 1)
        self._step_seconds += (times[0] - self._step_seconds) / min(steps_done + 1, 8)
        self._slow = self._step_seconds >= SLOW_STEP_SECONDS
        if self._probe is not None:
            self._pause = 0 if self._due else _PAUSE_AFTER_FALSE_ALARM
            self._end_probe(self._probe, step)
        # A young run is sampled more often, so that an early spike has a past to be held against.
        stride = min(self._stride, 1 << max(0, steps_done.bit_length() - 2))
        self._due = not (step + 1) % stride
        return None if spike is None else (spike, batches)

    def highest_rate(self) -> float | None:
        """Return the step's learning rate. Where we know of none, the script may have logged it."""
        highest = None
        for name, value in self.figures.items():
            if name.startswith("learning_rate") and (highest is None or value > highest):
                highest = value
        return self._logged_rate if highest is None else highest

    def step_so_far(self, frame: LiveFrame, step: int, sentinels: Sentinels) -> None:
        """At a hold inside a step, which may never end, send its figures and its rows."""
        loss = {} if sentinels.known_loss is None else {"loss": sentinels.loss}
        self._outbox.add_figures(step, self.figures | loss)
        self._outbox.add_batch(step, frame.batches())

    def flush(self, step: int) -> None:
        """At a hold or the end, send all that was waiting. It may wait for the device."""
        self.take_logged(wait=True)
        self._collect(wait=True)
        if self._probe is not None and (sample := self._probe.result(wait=True)) is not None:
            sample.step = step
            self._outbox.add_layers(sample)

    def add_figures(self, step: int, figures: Mapping[str, float]) -> None:
        self._outbox.add_figures(step, figures)

    def take_logged(self, *, wait: bool) -> None:
        """A name that is ours already gets `logged/` in front."""
        while told.logged and (wait or type(told.logged[0][2]) is float):
            step, name, value = told.logged.popleft()
            with suppress(TypeError, ValueError):
                number = value if isinstance(value, float) else float(value())
                self._logged_rate = number if name == "learning_rate" else self._logged_rate
                taken = name in self._own or name in self.figures
                self.add_figures(step or 0, {f"logged/{name}" if taken else name: number})

    def _end_probe(self, probe: LayerProbe, step: int) -> None:
        began = perf_counter()
        probe.after_update()
        self._collect(wait=True)
        self._probe, self._awaited = None, (step, probe)
        self._cost += perf_counter() - began
        self._collect(wait=False)

    def _collect(self, *, wait: bool) -> None:
        began = perf_counter()
        if self._awaited is None or (sample := self._awaited[1].result(wait=wait)) is None:
            return
        sample.step, self._awaited = self._awaited[0], None
        if sample.names:
            self._outbox.add_layers(sample)
        cost, self._cost = self._cost + perf_counter() - began, 0.0
        by_time = cost / (LAYERS_TIME_SHARE * max(self._step_seconds, 1e-6))
        steps = max(by_time, sample.ByteSize() / LAYERS_BYTES_PER_STEP, MIN_STRIDE)
        self._stride = min(MAX_STRIDE, 1 << math.ceil(math.log2(steps)))
