"""Each weight's norm, gradient norm and update ratio, and the norms of the optimizer's state."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.devices import Reading, each_norm, readings
from stepgate.adapters.torch.distributed.shards import Weight
from stepgate.adapters.torch.history.gradients import GradientNorms
from stepgate.adapters.torch.history.settings import OptimizerNames
from stepgate.adapters.torch.modes import without_modes
from stepgate.adapters.torch.tensors import local, sample, widened
from stepgate.agent.layers import MAX_WEIGHTS, SAMPLED_ELEMENTS, layer_sample
from stepgate_protos.v1.history_pb2 import LayerSample

_MAX_STATE_PARTS = 4


class TorchProbe:
    """Of a sharded weight it measures this rank's part."""

    def __init__(
        self,
        trained: Sequence[Weight],
        updating: Callable[[], Sequence[Tensor]],
        gradients: GradientNorms,
        optimizers: OptimizerNames,
        *,
        sharded: bool,
    ) -> None:
        self._trained = trained[:MAX_WEIGHTS]
        self._updating, self._gradients, self._optimizers = updating, gradients, optimizers
        self._sharded = sharded
        self._settings = optimizers.describe(trained, gradients.clipping)
        self._before: dict[Weight, Tensor] = {}
        self._figures: list[tuple[str, list[str], Reading, float]] = []

    def before_update(self, *, applied: bool) -> None:
        wanted, gradients = {id(weight) for weight in self._updating()}, self._gradients
        chosen = [each for each in self._trained if id(each.tensor) in wanted]
        with without_modes(kernels=True), _internals.unobserved():
            values = {each: part.values for each in chosen if (part := each.value())}
            self._measure("norm", {each.name: tensor for each, tensor in values.items()})
            if gradients.by_weight is not None:
                self._figures.append(("grad_norm", *gradients.by_weight, gradients.scale))
            elif not gradients.clipped and gradients.total() is not None:
                parts = {each.name: part.values for each in chosen if (part := each.gradient())}
                self._measure("grad_norm", parts, gradients.scale)
            for each, tensor in () if applied else values.items():
                if each not in self._before and (plain := local(tensor)) is not None:
                    self._before[each] = widened(sample(plain, SAMPLED_ELEMENTS)).clone()

    def after_update(self) -> None:
        before, self._before = self._before, {}
        with without_modes(kernels=True), _internals.unobserved():
            old, moves = {}, {}
            for each, earlier in before.items():
                if (part := each.value()) and (plain := local(part.values)) is not None:
                    now = widened(sample(plain, SAMPLED_ELEMENTS))
                    if now.shape == earlier.shape:
                        old[each.name], moves[each.name] = earlier, now - earlier
            self._measure("_old", old)
            self._measure("_moved", moves)
            state: dict[str, dict[str, Tensor]] = defaultdict(dict)
            for name, key, tensor in self._optimizers.state(self._trained):
                if (plain := local(tensor)) is not None:
                    state[key][name] = plain
            for key in list(state)[:_MAX_STATE_PARTS]:
                self._measure(key, state[key])

    def result(self, *, wait: bool) -> LayerSample | None:
        if any(reading.arrived is None for _, _, reading, _ in self._figures):
            if not wait:
                return None
            readings.fetch()
        figures: dict[str, dict[str, float]] = defaultdict(dict)
        with _internals.unobserved():
            for figure, names, reading, scale in self._figures:
                values = (value / scale for value in reading.get().tolist())
                figures[figure].update(zip(names, values, strict=True))
        old, moved = figures.pop("_old", {}), figures.pop("_moved", {})
        figures["update_ratio"] = {name: moved[name] / size for name, size in old.items() if size}
        found = layer_sample([each.name for each in self._trained], figures)
        found.sharded = self._sharded
        found.optimizers.CopyFrom(self._settings)
        return found

    def _measure(self, figure: str, tensors: Mapping[str, Tensor], scale: float = 1.0) -> None:
        if tensors:
            reading = Reading(each_norm(list(tensors.values())))
            self._figures.append((figure, list(tensors), reading, scale))
