"""What is known of a watched step beyond one call. JAX's own cache supplies the jaxprs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jax import tree_util

from stepgate.adapters.compiled.frame import LOOK, LOSS, MAX_COPIED_BYTES, Obstacle
from stepgate.adapters.jax import _internals
from stepgate.adapters.jax.arrays import has_room, output_of, own_bytes, readable_in_place
from stepgate.adapters.jax.layout import Arguments, Layout, find_layout
from stepgate.adapters.jax.libraries import LibraryStep
from stepgate.adapters.jax.nodes import JaxprNodes
from stepgate.adapters.jax.program import FlatJaxpr, upstream
from stepgate.agent.replays import JointReplays
from stepgate_common.frame import Node, Role, RunInfo

MAX_SIGNATURES = 16
"""How many traces, and how many forms of result, are remembered for one step."""
_NOT_JITTED = Obstacle(
    "The watched function is not itself jitted, so it cannot be replayed.",
    "Put stepgate.watch directly around the jit: stepgate.watch(jax.jit(step)).",
)
_COPY = "Keep a copy of them: stepgate.watch(step, copy_donated=True)."
_UNREADABLE = Obstacle(f"With {_internals.RELEASE}, the step cannot be replayed.", LOOK)


@dataclass
class TracedStep:
    """The step as JAX traced it for one signature, or else why it has no program."""

    obstacle: Obstacle | None = None
    program: FlatJaxpr | None = None
    layout: Layout | None = None
    arguments: Sequence[str] = ()

    @cached_property
    def description(self) -> JaxprNodes:
        assert self.program is not None and self.layout is not None
        return JaxprNodes(self.program, self.arguments, self.layout)

    @cached_property
    def outcomes(self) -> list[Node] | None:
        if self.program is None or self.layout is None:
            return None
        nodes, new_state = [], set(self.layout.state.values())
        for place, tensor in enumerate(self.program.results):
            name = self.layout.names[place]
            nodes.append(
                Node(
                    name,
                    "result",
                    Role.UPDATE if place in new_state else Role.FORWARD,
                    self.description.names_of([tensor]),
                    [output_of(name, tensor.aval)],
                    stack=self.description.nodes[tensor.op].stack if tensor.op else (),
                )
            )
        return nodes


@dataclass(frozen=True)
class CheckPlan:
    """How to check results of one form."""

    tree: Any
    static: Sequence[Any]
    """The static arguments, since `train=False` may change what the same results mean."""
    layout: Layout
    info: RunInfo
    in_place: bool
    weights: Sequence[str]


def describe(arguments: Arguments, layout: Layout) -> RunInfo:
    feeds = [name for name in arguments.names if name not in layout.state]
    loss = "" if layout.loss is None else LOSS
    return RunInfo(list(layout.tensors), feeds, layout.training, loss)


class WatchedStep:
    """A watched function."""

    def __init__(
        self, function: Callable[..., Any], copies: bool | None, library: LibraryStep | None = None
    ) -> None:
        self.function, self.library = function, library
        self.copies = copies
        """Whether to copy donated arguments; None until their size has decided."""
        self.uncopied = Obstacle(
            "The step's inputs were donated, so it cannot be replayed or skipped.", _COPY
        )
        self.replays: JointReplays | None = None
        """Set if the job has several processes."""
        self.options = options = _internals.jit_options(function)
        """What `jax.jit` was given; None if the function is not jitted, or that is unknown."""
        self.donated = options.donated if options else _internals.ArgumentSet()
        self.static = options.static if options else _internals.ArgumentSet()
        self.info = RunInfo(partial=options is None or not _internals.HAS_EQUATIONS)
        self.infinite: set[str] = set()
        """The arguments that held an Inf before the first step."""
        self._traces: list[TracedStep] = []
        self._plans: list[CheckPlan] = []

    def decide_on_copies(self, donated: Sequence[Any]) -> None:
        size = sum(map(own_bytes, donated))
        self.copies = size <= MAX_COPIED_BYTES and has_room(donated, size)
        self.uncopied = Obstacle(
            f"The step's donated inputs take {size / 2**20:,.0f} MiB, too much to be copied by "
            "default, so it cannot be replayed or skipped.",
            _COPY,
        )

    @property
    def guess(self) -> Layout | None:
        """The layout of an earlier call, for one that has neither a program nor a result yet."""
        return self._plans[0].layout if self._plans else None

    def trace(
        self, args: Sequence[Any], kwargs: dict[str, Any], arguments: Arguments
    ) -> TracedStep:
        if not _internals.HAS_EQUATIONS:
            return TracedStep(_UNREADABLE)
        if self.options is None:  # To trace it would run the script's Python a second time.
            return TracedStep(_NOT_JITTED)
        try:
            traced = self.function.trace(*args, **kwargs)  # type: ignore[attr-defined]
            for known in self._traces:
                same = known.program is not None and known.program.closed is traced.jaxpr
                if same and known.arguments == arguments.names:
                    return known
            program = FlatJaxpr(traced.jaxpr)
            if len(program.arguments) != len(arguments.leaves):
                raise ValueError("it closes over a value that is being traced")
            avals = [tensor.aval for tensor in program.results]
            layout = find_layout(arguments, traced.out_tree, avals, program)
        except Exception as error:
            reason = f"The step cannot be traced ({type(error).__name__}: {error!s:.200})."
            return TracedStep(Obstacle(reason, LOOK))
        effect = f"The step cannot be replayed, since its {program.effect} has a side effect."
        obstacle = Obstacle(effect, LOOK) if program.effect else None
        trace = TracedStep(obstacle, program, layout, arguments.names)
        self._traces = [trace, *self._traces][:MAX_SIGNATURES]
        return trace

    def known_plan(self, tree: Any, static: Any) -> CheckPlan | None:
        for plan in self._plans:
            if plan.tree == tree and plan.static == static:
                self.info = plan.info
                return plan
        return None

    def new_plan(
        self, trace: TracedStep, arguments: Arguments, result: Any, static: Any
    ) -> CheckPlan:
        leaves, tree = tree_util.tree_flatten(result)
        layout = trace.layout or find_layout(arguments, tree, leaves, None)
        in_place = readable_in_place([leaves[place] for place in layout.checked])
        info, checked = describe(arguments, layout), set(layout.checked)
        weights = [name for name, place in layout.state.items() if place in checked]
        if trace.program is not None:  # An optimizer's moments are state, but not weights.
            used = {t for op in trace.program.ops if op.context.within for t in op.inputs}
            used.update(t for op in upstream(list(used)) for t in op.inputs)
            inputs = trace.program.arguments
            weights = [n for n in weights if inputs[arguments.places[n]] in used] or weights
        plan = CheckPlan(tree, static, layout, info, in_place, weights)
        self._plans, self.info = [plan, *self._plans][:MAX_SIGNATURES], plan.info
        return plan
