"""One training step of `model.fit`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import keras
import numpy as np
from keras import tree

from stepgate.adapters.compiled.frame import (
    APPLIED,
    LOOK,
    LOSS,
    NEW,
    RELEASED,
    UNDOABLE,
    CompiledFrame,
    Obstacle,
    StepStage,
)
from stepgate.adapters.compiled.replay_values import ReplayValues
from stepgate.adapters.keras import _internals
from stepgate.adapters.keras.backends.base import KerasBackend
from stepgate.adapters.keras.replay import GRADIENTS, LayerReplay, defined_at
from stepgate.adapters.keras.tensors import dtype_of, is_float, output_of, size_of
from stepgate.adapters.unique_names import UniqueNames
from stepgate.agent.interface import UNKNOWN, Sentinels
from stepgate.agent.usercode import user_stack
from stepgate_common.errors import UnsupportedError
from stepgate_common.frame import Array, Node, Output, Role, RunInfo
from stepgate_common.tensors.stats import has_non_finite, summarise
from stepgate_protos.v1.tensor_pb2 import TensorStats

MAX_COPIED_BYTES = 2**26
_LEAST_SHARE = 2**-20
"""What adds less than this to a float32 sum is not known to within 6%."""
_NOT_COPIED = Obstacle(
    "The weights from before the step were not copied, so it cannot be replayed or skipped.",
    "Give `fit` a stepgate.adapters.keras.DebugCallback(copy_state=True).",
)
_DISTRIBUTED = Obstacle(
    "The step spans several replicas, and one of them cannot replay it alone.",
    "To find the layer, run the same batch on one device.",
)
_UNBUILT = Obstacle(
    "The model makes its variables inside its first step, so that step cannot be replayed.",
    "Build the model and its optimizer before `fit`.",
)
_GROUPED = Obstacle(
    "This group of batches cannot be taken apart, so it cannot be replayed.",
    "To find the layer, compile the model with steps_per_execution=1.",
)
_OWN_FUNCTION = Obstacle(
    "The script has replaced or wrapped Keras's train function, so the step cannot be replayed.",
    "To find the layer, leave train_function and make_train_function as they are for one run.",
)
_RAN_AS_GROUP = Obstacle("These steps ran as one group.", "`step` runs one alone, and shows it.")
_NO_MASKS = Obstacle(
    f"With {_internals.RELEASE}, the step cannot be replayed.",
    LOOK,
)
_OWN_STEP = "The replay calls the model and its compiled loss, not the model's own train_step."


class Fit:
    """What the steps of one `fit` share."""

    def __init__(
        self, backend: KerasBackend, copy_state: bool | None, steps_per_epoch: int
    ) -> None:
        self.backend, self._copy_state = backend, copy_state
        self.info = RunInfo([LOSS], (), True, LOSS, steps_per_epoch)
        self.stack = user_stack()
        self.own_step = type(backend.model).train_step is not keras.Model.train_step
        self.steps = 0
        self.dropping = False
        """Whether the last step had a bad loss, and left the weights alone."""
        self.layers: Sequence[Node] | None = None
        """The ops of the latest replay."""
        self.loss_inputs: Sequence[str] = ()
        self.list_variables()

    def list_variables(self) -> None:
        """Name the variables, and choose which to check. The first step may make more."""
        backend = self.backend
        backend.list_variables()
        variables, names = backend.variables, UniqueNames([LOSS])
        model_part, state_part = sum(backend.groups[:2]), sum(backend.groups[:3])
        prefix = f"{backend.model.name}/"
        self.names = [names.unique(variable.path.removeprefix(prefix)) for variable in variables]
        self.places = {name: place for place, name in enumerate(self.names[:state_part])}
        """The weights, the seeds and the optimizer's variables; not the metrics'."""
        self.rate_name = next((n for n in self.places if n.endswith("/learning_rate")), "")
        # To read a batch norm's statistics or a metric across replicas is a collective.
        floats = range(backend.groups[0] if backend.distributed else model_part)
        self.checked = [place for place in floats if is_float(variables[place])]
        self.infinite: set[int] | None = None
        """The weights that held an Inf before the first step, as a mask may."""
        small = sum(map(size_of, variables)) <= MAX_COPIED_BYTES
        self.copies = small if self._copy_state is None else bool(self._copy_state)
        tracker = next((metric for metric in backend.model.metrics if metric.name == LOSS), None)
        sums = [id(getattr(tracker, part, None)) for part in ("total", "count")]
        ids = [] if backend.distributed else list(map(id, variables))
        self.tracker = [ids.index(each) for each in sums if each in ids]


class KerasFrame(CompiledFrame):
    """Shows the state from before the step, until that is over. With no batch, it is a group."""

    outlives_step = True
    logs: Any = None
    _before: list[Any] | None = None
    _totals: Sequence[float] = ()
    _released = False

    def __init__(self, fit: Fit, batch: Any) -> None:
        self._fit, self._backend, self._batch = fit, fit.backend, batch
        self.end_of_input = fit.backend.end_of_input
        self.info = replace(fit.info, partial=True) if batch is None else fit.info

    def begin(self) -> None:
        """Before a fit's first step, have every variable made."""
        self._backend.build(self._batch)
        self._fit.list_variables()
        self._fit.infinite = set(self._backend.non_finite(self._fit.checked))
        self.info.feeds = list(self._inputs)

    def restored_steps(self) -> int:
        """Return how many batches the optimizer has had."""
        backend, optimizer = self._backend, getattr(self._backend.model, "optimizer", None)
        if not isinstance(optimizer, keras.Optimizer):
            return 0
        counter = _internals.batch_counter(getattr(optimizer, "inner_optimizer", optimizer))
        # On JAX a variable is empty during `fit`, so its value is asked of the backend.
        for place, variable in enumerate(backend.variables):
            if variable is counter:
                return int(backend.to_array(backend.value(place)))
        return 0

    def release(self) -> None:
        self._before = self._replay = self._batch = None
        self._inputs, self._released = {}, True

    @cached_property
    def _inputs(self) -> dict[str, Any]:
        if self._backend.grouped or self._batch is None:
            return {}
        names, found = UniqueNames([LOSS, *self._fit.names]), {}
        parts = self._batch if isinstance(self._batch, tuple | list) else [self._batch]
        for head, part in zip(("x", "y", "sample_weight"), parts, strict=False):
            for path, leaf in tree.flatten_with_path(part):
                if self._backend.is_concrete(leaf):
                    found[names.unique("/".join([head, *map(str, path)]))] = leaf
        return found

    @property
    def reversible(self) -> bool:
        return self._before is not None

    def _loss_totals(self) -> list[float]:
        backend = self._backend
        return [float(backend.to_array(backend.value(place))) for place in self._fit.tracker]

    def prepare(self, keep: bool) -> None:
        if self.stage is StepStage.RAN:  # It is to run again, after a `set`.
            self._restore(range(len(self._backend.variables)))
        elif (
            (keep or self._fit.copies)
            and not self._backend.distributed
            and self._backend.model.built
        ):
            self._before = self._backend.copies()
        self._totals = self._loss_totals()

    def execute(self) -> None:
        self.logs = self._backend.run(self._batch)
        vars(self).pop("_loss", None)

    @cached_property
    def _loss(self) -> float | None:
        """Keras logs the epoch's mean, so the step's own loss is what it added to the sums."""
        if len(self._totals) == 2:
            (total, count), (new_total, new_count) = self._totals, self._loss_totals()
            if not math.isfinite(total):
                return None
            if new_count > count:
                is_rounded_away = abs(new_total - total) < abs(total) * _LEAST_SHARE
                return None if is_rounded_away else (new_total - total) / (new_count - count)
        logs = self.logs if isinstance(self.logs, dict) else {}
        keys = [LOSS] if LOSS in logs else [key for key in logs if LOSS in str(key)]
        parts = [float(np.mean(self._backend.to_array(logs[key]))) for key in keys]
        return sum(parts) if parts else None

    def check(self) -> Sentinels:
        fit, backend, loss = self._fit, self._backend, self._loss
        if fit.steps == 1:
            count, infinite = len(backend.variables), fit.infinite
            fit.list_variables()
            fit.infinite = infinite if count == len(backend.variables) else set()
            self._before = self._before if count == len(backend.variables) else None
        non_finite = [
            place for place in backend.non_finite(fit.checked) if self._became_non_finite(place)
        ]
        # One NaN spoils Keras's sums until the epoch ends. The loss is then unknown, and is taken
        # to be still bad for as long as the job goes on dropping its steps.
        suspect = fit.dropping and self.reversible if loss is None else not math.isfinite(loss)
        fit.dropping = suspect and not non_finite and not self._weights_moved()
        bad_loss = fit.dropping if loss is None else suspect
        bad = [LOSS] if bad_loss else [NEW + fit.names[place] for place in non_finite]
        note = UNDOABLE if self.reversible else APPLIED
        if bad and fit.own_step and self.reversible:
            note = f"{note} {_OWN_STEP}"
        loss = UNKNOWN if loss is None else loss
        return Sentinels(loss, bad, note=note, applied=not self.reversible, dropped=fit.dropping)

    def _weights_moved(self) -> bool:
        """Whether a weight is seen to have changed, which takes the copy from before the step."""
        trainable = (self._before or [])[: self._backend.groups[0]]
        pairs = ((old, self._backend.value(place)) for place, old in enumerate(trainable))
        return any(bool(keras.ops.any(keras.ops.not_equal(old, new))) for old, new in pairs)

    def _became_non_finite(self, place: int) -> bool:
        value = self._backend.to_array(self._backend.value(place))
        if place in (self._fit.infinite or ()):
            return bool(np.isnan(value).any())
        return has_non_finite(value)

    def _restore(self, places: Sequence[int]) -> None:
        for place in places if self._before else ():
            self._backend.assign(place, self._before[place])  # type: ignore[index]

    def undo(self) -> None:
        """Put everything back, so that a group can be run again step by step."""
        self._restore(range(len(self._backend.variables)))
        self._fit.dropping = False

    def drop_update(self) -> None:
        """The seeds still move on, or the next step would draw the same numbers."""
        variables, self._backend.edited = self._backend.variables, True
        self._restore([n for n, each in enumerate(variables) if "seed_generator" not in each.path])

    def sources(self) -> Sequence[Node]:
        variables = self._backend.variables
        inputs = [(name, Role.INPUT, value) for name, value in self._inputs.items()]
        state = [(name, Role.VARIABLE, variables[n]) for name, n in self._fit.places.items()]
        return [
            Node(name, role.value, role, outputs=[output_of(name, value)])
            for name, role, value in (*inputs, *state)
        ]

    def outcomes(self) -> Sequence[Node]:
        fit, model = self._fit, self._backend.model
        losses = [*tree.flatten(getattr(model, "loss", None)), model.compute_loss]
        stack = (*[at for each in losses for at in defined_at(each)][:1], *fit.stack)
        output = Output(LOSS, "float32", ())
        nodes = [Node(LOSS, "Loss", Role.FORWARD, fit.loss_inputs, [output], stack=stack)]
        readers = {name: node for node in reversed(fit.layers or ()) for name in node.inputs}
        for place in fit.checked:
            name, kind = fit.names[place], type(model.optimizer).__name__
            inputs, stack = [name, GRADIENTS + name], fit.stack
            if place >= self._backend.groups[0] and (layer := readers.get(name)):
                inputs, stack, kind = list(layer.inputs), layer.stack, layer.type
            output = output_of(NEW + name, self._backend.variables[place])
            nodes.append(Node(NEW + name, kind, Role.UPDATE, inputs, [output], stack=stack))
        return nodes

    def obstacle(self) -> Obstacle | None:
        if self._released:
            return RELEASED
        if self._backend.distributed:
            return _DISTRIBUTED
        if self._backend.grouped:
            return _OWN_FUNCTION if self._backend.own_function else _GROUPED
        if self._batch is None:
            return _RAN_AS_GROUP if self.reversible else _NOT_COPIED
        if not _internals.HAS_MASKS:
            return _NO_MASKS
        if self.stage is StepStage.READY:
            return None if self._backend.model.built else _UNBUILT
        if self.reversible:
            return None
        return _UNBUILT if self._fit.copies else _NOT_COPIED

    def ops_without_replay(self) -> Sequence[Node] | None:
        return self._fit.layers

    def dtypes(self) -> Iterable[str]:
        model = self._backend.model
        return {*super().dtypes(), *(layer.compute_dtype for layer in [model, *model.layers])}

    def optimizer_settings(self) -> Mapping[str, str]:
        optimizer = getattr(self._backend.model, "optimizer", None)
        if not isinstance(optimizer, keras.Optimizer):
            return {}
        config = vars(optimizer).items()  # `get_config` reads a variable, which on JAX is empty.
        plain = {k: str(v) for k, v in config if k[0] != "_" and isinstance(v, float | None)}
        rates = {name: str(np.float32(rate)) for name, rate in self.figures().items()}
        return {"optimizer": type(optimizer).__name__, **plain, **rates}

    def replay(self, replay_values: ReplayValues) -> Sequence[Node]:
        fit, values = self._fit, self._before or self._backend.copies()
        replay = LayerReplay(self._backend, fit.names, values, replay_values, fit.stack)
        fit.layers, fit.loss_inputs = replay.run(self._batch, self._inputs), replay.loss_inputs
        return fit.layers

    def lookup(self, name: str) -> Any:
        ran = self.stage in (StepStage.RAN, StepStage.OVER)
        if (place := self._fit.places.get(name)) is not None:
            if self._before and self.stage is StepStage.RAN:
                return self._before[place]
            return self._backend.value(place)
        if ran and name == LOSS:
            return None if self._loss is None else np.float32(self._loss)
        if ran and name.startswith(NEW) and name.removeprefix(NEW) in self._fit.places:
            return self._backend.value(self._fit.places[name.removeprefix(NEW)])
        return self._inputs.get(name)

    def write(self, tensor: str, value: Array, *, dry_run: bool = False) -> None:
        if tensor in self._inputs and self._backend.distributed:
            raise UnsupportedError("A batch that is spread over replicas cannot be changed.")
        if self.end_of_input and self.stage is StepStage.RAN and self.reversible:
            raise UnsupportedError(
                "That would run the step again, and its batch is gone. "
                "`skip` the step, or `set` the value at the next gate."
            )
        super().write(tensor, value, dry_run=dry_run)

    def store(self, name: str, value: Array) -> None:
        old, self._backend.edited = self.lookup(name), True
        new = keras.ops.convert_to_tensor(np.array(value), dtype_of(old))
        if name in self._inputs:
            self._batch = tree.map_structure(lambda x: new if x is old else x, self._batch)
            del self._inputs
        elif self._before and self.stage is StepStage.RAN:
            self._before[self._fit.places[name]] = new
        else:
            self._backend.assign(self._fit.places[name], new)

    def to_array(self, value: Any) -> Array:
        return np.asarray(value if isinstance(value, np.generic) else self._backend.to_array(value))

    def summarise(self, name: str, value: Any) -> TensorStats:
        if isinstance(value, np.ndarray | np.generic):
            return summarise(name, np.asarray(value))
        return self._backend.summary(name, value)

    def weight_names(self) -> Sequence[str]:
        return self._fit.names[: self._backend.groups[0]]

    def sample_weight(self, name: str, limit: int) -> Array:
        return self._backend.sample(self.lookup(name), limit)

    def state_names(self) -> Sequence[str]:
        return [name for name in self._fit.places if "seed_generator" not in name]

    def figures(self) -> dict[str, float]:
        """Only a rate that is a variable: a schedule would have to be computed."""
        name = self._fit.rate_name
        return {"learning_rate": float(self.to_array(self.lookup(name)))} if name else {}

    def notes(self) -> Sequence[str]:
        return super().notes() or ([_OWN_STEP] if self._fit.own_step else [])
