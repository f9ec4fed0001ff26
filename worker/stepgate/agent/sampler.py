"""Sample weights and batches after some steps, at a cost that does not grow with the model."""

import time
import zlib
from collections.abc import Callable, Iterable

import numpy as np

from stepgate.agent.interface import LiveFrame, Samples
from stepgate_common.frame import Array
from stepgate_common.tensors.stats import has_non_finite
from stepgate_protos.v1.worker_pb2 import Sample

MAX_WEIGHTS = 32
ELEMENTS = 512
TIME_SHARE = 0.005
EARLY_STEPS = 16
"""Most faults are there from the start, so these steps are sampled whatever that costs."""
MIN_STRIDE, MAX_STRIDE = 4, 1024
MAX_REPLICA_STRIDE = 8
"""Replicas that come apart are to be caught near the step that did it, whatever that costs."""


class Sampler:
    """Picks steps by a stride that is a power of two, so that all ranks share some of them."""

    def __init__(self) -> None:
        self.stride = 1
        self.awaited: tuple[int, str, Callable[[], Samples | None]] | None = None
        self._of_replicas = False
        self._last = time.perf_counter()
        self._seen_finite: set[str] = set()

    def request(self, frame: LiveFrame, step: int, steps_done: int) -> None:
        """Sample the weights as this step left them. On an accelerator, nothing waits for that."""
        began = time.perf_counter()
        replicas = frame.replica_group()
        group, self._of_replicas = replicas or frame.data_group(), bool(replicas)
        names = _choose(list(frame.weight_names()), step)
        self.awaited = step, group, frame.request_samples(names, ELEMENTS, of_batch=bool(group))
        now = time.perf_counter()
        if steps_done >= EARLY_STEPS:
            share = (now - began) / max(began - self._last, 1e-9)
            if share > TIME_SHARE:
                self.stride *= 2
            elif share < TIME_SHARE / 4:
                self.stride //= 2
            longest = MAX_REPLICA_STRIDE if replicas else MAX_STRIDE
            self.stride = min(max(self.stride, MIN_STRIDE), longest)
        self._last = now

    def collect(self) -> tuple[Sample | None, list[str]]:
        """Return fingerprints, if the rank has replicas, and weights that are no longer finite."""
        if self.awaited is None or (samples := self.awaited[2]()) is None:
            return None, []
        (step, group, _), self.awaited = self.awaited, None
        spoiled = []
        for name, values in samples.weights.items():
            if not has_non_finite(values):
                self._seen_finite.add(name)
            elif name in self._seen_finite:
                self._seen_finite.remove(name)
                spoiled.append(name)
        if not group:
            return None, spoiled
        shared = samples.weights if self._of_replicas else {}
        hashes = {name: _hash([values]) for name, values in shared.items()}
        batch = _hash(samples.batch) if samples.batch else None
        sample = Sample(step=step, replica_group=group, weights=hashes, batch=batch)
        sample.sharded = not self._of_replicas
        return sample, spoiled


def _choose(names: list[str], step: int) -> list[str]:
    """Spread the choice over the model, and move it with the step, alike on every rank."""
    spacing = -(-len(names) // MAX_WEIGHTS) or 1
    return names[zlib.crc32(step.to_bytes(8, "little")) % spacing :: spacing]


def _hash(arrays: Iterable[Array]) -> int:
    crc, adler = 0, 1
    for array in arrays:
        data = (
            repr(array.tolist()).encode() if array.dtype.hasobject else np.asarray(array).tobytes()
        )
        crc, adler = zlib.crc32(data, crc), zlib.adler32(data, adler)
    return crc << 32 | adler
