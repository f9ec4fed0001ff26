"""One call of a watched step."""

import re
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import tree_util

from stepgate.adapters.compiled.frame import RELEASED, CompiledFrame, Obstacle, StepStage
from stepgate.adapters.compiled.replay_values import ReplayValues
from stepgate.adapters.jax import arrays, processes
from stepgate.adapters.jax._internals import ArgumentSet
from stepgate.adapters.jax.layout import Arguments, Layout
from stepgate.adapters.jax.nodes import pads_implicitly
from stepgate.adapters.jax.program import JaxprOp, JaxprValue
from stepgate.adapters.jax.replay import JaxprReplay
from stepgate.adapters.jax.tracing import CheckPlan, TracedStep, WatchedStep, describe
from stepgate.adapters.losses.checks import faults_of_loss
from stepgate.agent.interface import UNKNOWN, Observation, Sentinels
from stepgate_common.errors import StepgateError, UnsupportedError
from stepgate_common.frame import Array, Attribute, Node, Role
from stepgate_protos.v1.tensor_pb2 import TensorStats

_NOT_RUN = "it is on a branch that was not taken, or in a loop that made no turn"
_RANDOM_COUNT = re.compile(r"rngs?/(\w+/)?count$")
_COUNTER = re.compile(r"(?!.*rng).+/(count|step)")


class JaxFrame(CompiledFrame):
    """Holds the call's arguments and results. All else is worked out when it is first wanted."""

    result: Any = None
    _plan: CheckPlan | None = None
    _leaves: list[Any] | None = None
    _leaves_before: Sequence[Any] = ()
    _donated = False
    _released = False
    _copies: dict[int | str, Any] | None = None

    _given: tuple[Sequence[Any], dict[str, Any]] | None = None
    """The script's own arguments, once copies have taken their place."""

    def __init__(
        self, step: WatchedStep, args: Sequence[Any], kwargs: dict[str, Any], number: int
    ) -> None:
        self._step, self._args, self._kwargs, self._number = step, args, kwargs, number
        self.info, self.has_peers = step.info, step.replays is not None

    @cached_property
    def _arguments(self) -> Arguments:
        function, library = self._step.function, self._step.library
        arguments = Arguments(function, self._args, self._kwargs)
        if library is not None:
            arguments.rename(
                library.naming(Arguments(function, *self._given) if self._given else arguments)
            )
        return arguments

    @cached_property
    def _trace(self) -> TracedStep:
        return self._step.trace(self._args, self._kwargs, self._arguments)

    @property
    def _layout(self) -> Layout | None:
        if self._released:
            return self._plan.layout if self._plan else None
        if self._trace.layout is None and self.stage in (StepStage.RAN, StepStage.OVER):
            return self._planned().layout
        return self._trace.layout or self._step.guess

    def _planned(self) -> CheckPlan:
        """Flatten the result, and return what is known of results like it."""
        if self._plan is None:
            self._leaves, tree = tree_util.tree_flatten(self.result)
            static = self._values_at(self._step.static)[1] if any(self._step.static) else ()
            self._plan = self._step.known_plan(tree, static) or self._step.new_plan(
                self._trace, self._arguments, self.result, static
            )
            self.info = self._plan.info
        return self._plan

    def _values_at(self, which: ArgumentSet) -> tuple[list[int | str], list[Any]]:
        args, kwargs = self._args, self._kwargs
        found = which.places(args, kwargs)
        return found, [args[at] if isinstance(at, int) else kwargs[at] for at in found]

    def _new_values(self) -> list[Any]:
        self._planned()
        return self._leaves or []

    def foresee(self) -> None:
        self._note_infinite()
        if (layout := self._layout) is not None:
            self.info = self._step.info = describe(self._arguments, layout)

    def faults_of_loss(self) -> list[Observation]:
        program, layout = self._trace.program, self._trace.layout
        if program is None or layout is None or layout.loss is None or not layout.training:
            return []
        described = self._trace.description
        implicit = {node.name for op, node in described.nodes.items() if pads_implicitly(op)}
        nodes = [*self.sources(), *described.nodes.values()]
        return faults_of_loss(
            nodes, described.names.get(program.results[layout.loss], ""), implicit
        )

    def restored_steps(self) -> int:
        """Return the `count` of an Optax state, or the `step` of a train state, or else 0."""
        layout, arguments = self._layout, self._arguments
        names = [name for name in (layout.state if layout else ()) if _COUNTER.fullmatch(name)]
        leaves = (arguments.leaves[arguments.places[name]] for name in names)
        scalars = (each for each in leaves if not (arrays.shape_of(each) or arrays.is_key(each)))
        return min((int(each) for each in scalars if not arrays.is_float(each)), default=0)

    def release(self) -> None:
        self._args, self._kwargs, self._replay, self._released = (), {}, None, True
        self._given, self._leaves_before = None, ()
        vars(self).pop("_arguments", None)

    @property
    def reversible(self) -> bool:
        if self._donated or self._step.options is not None:
            return not self._donated
        return not (any(map(arrays.is_deleted, self._arguments.leaves)) or self._wrote_in_place())

    def _wrote_in_place(self) -> bool:
        """Whether a function that is not jitted put new state into the script's own containers."""
        if self.stage is not StepStage.RAN or not self._leaves_before:
            return False
        now = jax.tree.leaves((self._args, self._kwargs))
        written = set(map(id, now)) - set(map(id, self._leaves_before))
        new = self._new_values()
        return any(id(new[place]) in written for place in self._planned().layout.state.values())

    def prepare(self, keep: bool) -> None:
        step = self._step
        if step.options is None:
            self._leaves_before = jax.tree.leaves((self._args, self._kwargs))
        if not any(step.donated):
            return
        donated, trees = self._values_at(step.donated)
        self._donated = bool(donated)
        if donated and (keep or step.copies is not False):
            try:
                if step.copies is None:
                    step.decide_on_copies(
                        [e for e in jax.tree.leaves(trees) if isinstance(e, jax.Array)]
                    )
                if not (keep or step.copies):
                    return
                self._copies = dict(zip(donated, _copied(trees), strict=True))
            except (RuntimeError, TypeError, ValueError):  # No memory, or an error of the script's.
                return
            self._donated = False

    def execute(self) -> None:
        args, kwargs = self._args, self._kwargs
        if copies := self._copies:  # The script's own arrays are donated, as without us.
            self._args = [copies.get(place, value) for place, value in enumerate(args)]
            self._kwargs = {key: copies.get(key, value) for key, value in kwargs.items()}
            self._copies, self._given = None, (args, kwargs)
            vars(self).pop("_arguments", None)
        self.result = self._step.function(*args, **kwargs)
        self._plan = None

    def check(self) -> Sentinels | None:
        plan = self._planned()
        layout, leaves = plan.layout, self._leaves or []
        if not layout.training:
            return None
        checked = layout.checked
        found = arrays.non_finite([leaves[place] for place in checked], plan.in_place)
        loss = UNKNOWN if layout.loss is None else float(np.asarray(leaves[layout.loss]).real)
        if not found:
            return Sentinels(loss, applied=self._donated)
        bad = [checked[n] for n in found if not self._was_infinite(layout, checked[n])]
        dropped = bad == [layout.loss] and not (self.reversible and self._weights_moved(plan))
        # What a bad loss did to the weights is only its consequence.
        names = [layout.names[place] for place in (bad[:1] if layout.loss in bad else bad)]
        unshared = (
            self.has_peers
            and layout.loss not in bad
            and any(processes.is_split(leaves[n]) for n in bad)
        )
        return Sentinels(
            loss, names, applied=not self.reversible, dropped=dropped, only_loss=unshared
        )

    def _weights_moved(self, plan: CheckPlan) -> bool:
        arguments, leaves = self._arguments, self._new_values()
        pairs = (
            (arguments.leaves[arguments.places[name]], leaves[plan.layout.state[name]])
            for name in plan.weights
            if name in arguments.places
        )
        return any(arrays.differ(old, new) for old, new in pairs)

    def _was_infinite(self, layout: Layout, place: int) -> bool:
        """Whether a variable holds only an Inf that the script gave it, as a best score may."""
        new = self._new_values()[place]
        if place == layout.loss or not arrays.is_local(new) or np.isnan(np.asarray(new)).any():
            return False
        return any(layout.state.get(name) == place for name in self._step.infinite)

    def _note_infinite(self) -> None:
        """Before the first step, see which arguments start with an Inf."""
        arguments = self._arguments
        floats = {
            name: leaf
            for name, leaf in zip(arguments.names, arguments.leaves, strict=True)
            if arrays.is_tensor(leaf) and arrays.is_float(leaf) and not arrays.is_deleted(leaf)
        }
        found = arrays.non_finite(values := list(floats.values()), arrays.readable_in_place(values))
        self._step.infinite.update(list(floats)[place] for place in found)

    def _rebuild_result(self) -> None:
        self.result = tree_util.tree_unflatten(self._planned().tree, self._new_values())

    def drop_update(self) -> None:
        arguments, leaves = self._arguments, self._new_values()
        for name, place in self._planned().layout.state.items():
            if name in arguments.places and not _is_random_state(name, leaves[place]):
                leaves[place] = arguments.leaves[arguments.places[name]]
        self._rebuild_result()

    def sources(self) -> Sequence[Node]:
        if self._released:
            state = self._plan.layout.state if self._plan else {}
            return [_source(name, self.lookup(name), True) for name in state]
        layout, arguments = self._layout, self._arguments
        return [
            _source(name, leaf, layout is not None and name in layout.state)
            for name, leaf in zip(arguments.names, arguments.leaves, strict=True)
            if arrays.is_tensor(leaf)
        ]

    def outcomes(self) -> Sequence[Node]:
        if (layout := self._layout) is None:
            return []
        if not self._released and (traced := self._trace.outcomes) is not None:
            return traced
        if self.stage in (StepStage.READY, StepStage.FAILED):
            return []
        new_state, leaves = set(layout.state.values()), self._new_values()
        return [
            Node(
                name,
                "result",
                Role.UPDATE if place in new_state else Role.FORWARD,
                outputs=[arrays.output_of(name, leaves[place])],
            )
            for name, place in layout.tensors.items()
        ]

    def obstacle(self) -> Obstacle | None:
        if self._released:
            return RELEASED
        if self._trace.obstacle:
            return self._trace.obstacle
        if self._donated or any(map(arrays.is_deleted, self._arguments.leaves)):
            return self._step.uncopied
        return None

    def ops_without_replay(self) -> Sequence[Node] | None:
        program = self._trace.program
        if program and not self.obstacle() and all(isinstance(i, JaxprOp) for i in program.items):
            return list(self._trace.description.nodes.values())
        return None

    def dtypes(self) -> Iterable[str]:
        nodes = self._trace.description.nodes.values() if self._trace.program else self.sources()
        return {output.dtype for node in nodes for output in node.outputs}

    def replay(self, replay_values: ReplayValues) -> Sequence[Node]:
        program, layout, description = self._trace.program, self._layout, self._trace.description
        assert program is not None and layout is not None

        together = not all(map(arrays.is_local, self._arguments.leaves))
        elsewhere: set[JaxprValue] = set()
        placements: dict[JaxprOp | None, str] = {}

        def keep(tensor: JaxprValue, value: Any) -> None:
            if tensor.op is not None:
                replay_values.add(description.names[tensor], value, arrays.size_of(value))
            if together and processes.is_split(value):
                placements[tensor.op] = processes.placement_of(value)
                if arrays.is_float(value) and processes.is_bad_elsewhere(value):
                    elsewhere.add(tensor)

        replay, replays = JaxprReplay(program, keep), self._step.replays
        with replays.replaying() if replays else nullcontext():
            if together:
                processes.agree(replays, self._number)
            for tensor, value in zip(program.arguments, self._arguments.leaves, strict=True):
                keep(tensor, value)
            for name, value in zip(layout.names, replay.run(self._arguments.leaves), strict=True):
                replay_values.add(name, value, arrays.size_of(value))
        nodes = []
        for op, node in description.nodes.items():
            if op not in replay.ran:
                node = replace(node, why_not=_NOT_RUN)
            if op in replay.turns:
                node = replace(node, attributes={**node.attributes, "turn": str(replay.turns[op])})
            if op in replay.extra_inputs:
                node = replace(
                    node, inputs=description.names_of([*op.inputs, *replay.extra_inputs[op]])
                )
            if op in placements:
                node = replace(
                    node, attributes={**node.attributes, Attribute.PLACEMENT: placements[op]}
                )
            if not elsewhere.isdisjoint(
                op.inputs
            ):  # What it makes of that is no fault of this rank's.
                phase = {Attribute.PHASE: node.role.value}
                node = replace(node, role=Role.COLLECTIVE, attributes={**node.attributes, **phase})  # type: ignore[dict-item]
            nodes.append(node)
        return nodes

    def join_replay(self, step: int, micro_batch: int | None) -> None:
        if step != self._number or self.obstacle():
            raise StepgateError("This rank cannot replay that step.")
        self._replay = self._failure = None
        self._replayed_ops()

    def _new_place(self, name: str) -> int | None:
        """Return where among the results a name's present value is, if it is there."""
        if self.stage in (StepStage.READY, StepStage.FAILED) or (self._released and not self._plan):
            return None
        layout = self._planned().layout
        if name in layout.state and (self.stage is StepStage.OVER or not self.reversible):
            return layout.state[name]
        return layout.tensors.get(name)

    def lookup(self, name: str) -> Any:
        if (place := self._new_place(name)) is not None:
            return self._new_values()[place]
        place = None if self._released else self._arguments.places.get(name)
        return None if place is None else self._arguments.leaves[place]

    def write(self, tensor: str, value: Array, *, dry_run: bool = False) -> None:
        if processes.is_split(self.lookup(tensor)):
            raise UnsupportedError(f"{tensor} is sharded over processes, so it cannot be set.")
        super().write(tensor, value, dry_run=dry_run)

    def store(self, name: str, value: Array) -> None:
        new = arrays.like(self.lookup(name), value)
        if (place := self._new_place(name)) is not None:
            self._new_values()[place] = new
            self._rebuild_result()
        else:
            self._arguments.leaves[self._arguments.places[name]] = new
            self._args, self._kwargs = self._arguments.rebuilt()

    def to_array(self, value: Any) -> Array:
        return arrays.to_array(value)

    def summarise(self, name: str, value: Any) -> TensorStats:
        return arrays.summary(name, value)

    def weight_names(self) -> Sequence[str]:
        return self._plan.weights if self._plan else ()

    def sample_weight(self, name: str, limit: int) -> Array:
        return arrays.sample(self.lookup(name), limit)

    def state_names(self) -> Sequence[str]:
        """A random key moves on, as it does when a step is skipped."""
        values = {name: self.lookup(name) for name in (self._layout.state if self._layout else ())}
        if not all(map(arrays.is_local, values.values())):
            raise UnsupportedError("its arrays span processes.")
        return [
            n for n, value in values.items() if value is not None and not _is_random_state(n, value)
        ]

    def results(self) -> Sequence[tuple[str, Array]]:
        leaves = self._new_values()
        floats = {name: leaves[place] for name, place in self._planned().layout.tensors.items()}
        return [
            (name, arrays.to_array(value))
            for name, value in floats.items()
            if arrays.is_float(value) and arrays.is_local(value)
        ]

    def notes(self) -> Sequence[str]:
        program = None if self.obstacle() else self._trace.program
        if program and any(op.kind == "loop_input" for op in program.ops):
            loops = "A loop shows its first turn that made a NaN or an Inf, or else its last."
            return [*super().notes(), loops]
        return super().notes()


def _source(name: str, value: Any, is_state: bool) -> Node:
    role = Role.VARIABLE if is_state else Role.INPUT
    node = Node(name, role.value, role, outputs=[arrays.output_of(name, value)])
    if processes.is_split(value):
        node.attributes = {Attribute.PLACEMENT: processes.placement_of(value)}
    return node


def _is_random_state(name: str, value: Any) -> bool:
    """A skipped step's key still moves on, or the next step would draw the same numbers."""
    raw = getattr(value, "dtype", None) == np.uint32 and arrays.shape_of(value)[-1:] == (2,)
    return raw or arrays.is_key(value) or bool(_RANDOM_COUNT.search(name))


def _copied(trees: list[Any]) -> list[Any]:
    leaves, tree = tree_util.tree_flatten(trees)
    fresh = iter(arrays.copies([leaf for leaf in leaves if isinstance(leaf, jax.Array)]))
    leaves = [next(fresh) if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
    return tree_util.tree_unflatten(tree, leaves)  # type: ignore[no-any-return]
