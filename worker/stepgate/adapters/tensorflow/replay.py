"""Run a step's program one op at a time, on copies of its variables, and name each op."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from stepgate.adapters.compiled.frame import LOOK, NoReplay, Obstacle
from stepgate.adapters.compiled.replay_values import ReplayValues
from stepgate.adapters.tensorflow import _internals
from stepgate.adapters.tensorflow.program import (
    MAX_OPS,
    READS_BATCH,
    TfCall,
    TfProgram,
    calls_of,
    graphs_called,
    touches_variable,
    writes_variable,
)
from stepgate.adapters.tensorflow.variables import TfVariable
from stepgate.adapters.tensorflow_graphs import RANDOM_OPS
from stepgate.adapters.unique_names import UniqueNames
from stepgate_common.frame import Attribute, Location, Node, Output, Role

MAX_ATTRIBUTE_TEXT = 120
_ALIASES = (
    "Identity",
    "IdentityN",
    "EnsureShape",
    "CheckNumerics",
    "CheckNumericsV2",
    "_EagerConst",
)
_LEFT_OUT = re.compile(r"NoOp|Print|Assert|Write\w*Summary|FlushSummary|DisableCopyOnRead")
_HARMLESS = re.compile(r"LookupTable(Find|Size)|Timestamp|Optional")
_OUR_SEEDS = {"seed": 0x57E96A7E, "seed2": 1}
_ALL_REDUCE = ("CollectiveReduce",)
_FROM_ITERATOR = Obstacle(
    "The step takes its batch from an iterator inside its tf.function, so it cannot be replayed.",
    "Call `next` in the training loop, and pass the batch to the step.",
)


class _Held(NamedTuple):
    name: str
    """Empty for what is not shown."""
    value: Any
    variable: TfVariable | None = None
    """Set if the value is the handle of that variable's copy."""


def output_of(name: str, value: Any) -> Output:
    return Output(name, value.dtype.name, tuple(value.shape))


class OpReplay:
    """`inputs` and `variables` have the names that the frame's own nodes have."""

    def __init__(
        self,
        into: ReplayValues,
        inputs: Mapping[str, Any],
        variables: Mapping[TfVariable, str],
        before: Mapping[TfVariable, Any],
        reserved: Sequence[str],
    ) -> None:
        self.nodes: list[Node] = []
        self.stood_in = self.drew = False
        """Whether an all-reduce had this worker's share alone, or an op drew other numbers."""
        self._into, self._inputs, self._before = into, inputs, before
        self._latest = dict(variables)
        self._variables = {each.key: each for each in variables}
        self._copies: dict[TfVariable, Any] = {}
        self._names = UniqueNames([*inputs, *variables.values(), *reserved])
        self._roles: dict[str, Role] = {}

    def run(self, program: TfProgram) -> list[tuple[str, Any]]:
        """Return the program's results, each with the name of the tensor that it is."""
        given = {key: self._given(tensor) for key, tensor in program.given.items()}
        results = self._block(list(program.calls), given, program.results, None)
        return [(each.name, each.value) for each in results]

    def final(self, variable: TfVariable) -> tuple[str, Any]:
        handle = self._copy_of(variable).value
        return self._latest[variable], tf.raw_ops.ReadVariableOp(
            resource=handle, dtype=variable.dtype
        )

    def _copy_of(self, variable: TfVariable) -> _Held:
        if variable not in self._copies:
            value = self._before[variable] if variable in self._before else variable.read()
            handle = self._copies[variable] = _internals.new_handle(variable.dtype, value.shape)
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)
        return _Held("", self._copies[variable], variable)

    def _given(self, tensor: Any) -> _Held:
        if (variable := self._variables.get(_internals.key_of(tensor))) is not None:
            return self._copy_of(variable)
        for name, value in self._inputs.items():
            if value is tensor or (isinstance(value, np.ndarray) and _is_same(value, tensor)):
                return _Held(name, tensor)
        if not tensor.dtype.is_floating:
            return _Held("", tensor)
        for variable, old in self._before.items() if tensor.shape.rank else ():
            # An eager op that is given a variable reads it with no op of its own.
            if (
                variable in self._latest
                and old.shape == tensor.shape
                and _is_same(old.numpy(), tensor)
            ):
                return _Held(self._latest[variable], tensor)
        role = Role.INPUT if tensor.shape.rank else Role.CONSTANT
        name = "captured" if tensor.shape.rank else "Const"
        return self._add(TfCall("Const", (), (), name=name), role, (), [tensor])[0]

    def _block(
        self,
        calls: Sequence[TfCall],
        known: dict[Hashable, _Held],
        results: Sequence[Hashable],
        outer: TfCall | None,
    ) -> list[_Held]:
        readers = Counter([*results, *(key for call in calls for key in call.inputs)])
        for call in calls:
            if outer is not None:
                call.name = "/".join(filter(None, [_scope_of(outer), call.name]))
                call.backward |= outer.backward
                call.stack = call.stack or outer.stack
            made = self._call(call, [known[key] for key in call.inputs])
            known.update(pair for pair in zip(call.outputs, made, strict=False) if readers[pair[0]])
            readers.subtract(call.inputs)
            for key in call.inputs:
                if not readers[key]:
                    known.pop(key, None)
        return [known[key] for key in results]

    def _graph(self, graph: Any, inputs: Sequence[_Held], call: TfCall) -> list[_Held]:
        known: dict[Hashable, _Held] = {
            t.name: e for t, e in zip(graph.inputs, inputs, strict=True)
        }
        return self._block(
            list(calls_of(graph)), known, [each.name for each in graph.outputs], call
        )

    def _call(self, call: TfCall, inputs: list[_Held]) -> list[_Held]:
        kind, values = call.kind, [each.value for each in inputs]
        if kind in _ALIASES:
            return inputs
        if kind.endswith("PartitionedCall") and call.graphs:
            return self._graph(call.graphs[0], inputs, call)
        if kind.endswith(("If", "Case")) and call.graphs:
            index = int(values[0])
            return self._graph(
                call.graphs[index if 0 <= index < len(call.graphs) else -1], inputs[1:], call
            )
        if call.results is not None:
            if kind == "VarHandleOp":
                return list(map(self._given, call.results))
            drawn = Role.COLLECTIVE if kind.startswith("Collective") else None
            return self._add(
                call,
                drawn or (None if RANDOM_OPS.match(kind) else Role.INPUT),
                inputs,
                call.results,
            )
        if _LEFT_OUT.match(kind):
            return []
        if kind == "Const":
            return self._add(call, Role.CONSTANT, (), [_constant(call)])
        if kind.startswith(_ALL_REDUCE):
            self.stood_in, attrs = True, _settings(call)
            summed = (attrs["merge_op"], attrs["final_op"]) == (b"Add", b"Id")
            size = tf.cast(attrs.get("group_size") or values[1], values[0].dtype) if summed else 1
            return self._add(call, None, inputs[:1], [values[0] * size])
        self._refuse_effects(kind, call.graphs, inputs)
        if RANDOM_OPS.match(kind):  # Ops with the same seeds may share a generator.
            call.attrs = [part for pair in (_settings(call) | _OUR_SEEDS).items() for part in pair]
        outputs = _internals.run_op(kind, values, call.attrs, len(call.outputs))
        if kind == "ReadVariableOp":
            return [_Held(self._latest[inputs[0].variable], outputs[0])]  # type: ignore[index]
        return self._with_writes(call, inputs, outputs)

    def _with_writes(self, call: TfCall, inputs: list[_Held], outputs: list[Any]) -> list[_Held]:
        """An op that changes variables is shown as making their new values."""
        writes = writes_variable(call.kind) or any(map(_writes, call.graphs))
        changed = [each.variable for each in inputs if each.variable and writes]
        read = inputs[1:] if call.kind == "AssignVariableOp" else inputs
        news = [self.final(each)[1] for each in changed]
        role = Role.UPDATE if changed and not call.graphs else None
        made = self._add(call, role, read, [*outputs, *news])
        self._latest.update(zip(changed, (e.name for e in made[len(outputs) :]), strict=True))
        if call.graphs:  # A loop hands its variables on, each in its own place.
            return [old if old.variable else new for old, new in zip(inputs, made, strict=False)]
        return made[: len(outputs)]

    def _refuse_effects(self, kind: str, graphs: Sequence[Any], inputs: Sequence[_Held]) -> None:
        for graph in graphs:
            for op in graph.get_operations():
                if not op.type.startswith(("NoOp", "Assert")):
                    self._refuse_effects(op.type, graphs_called(op), ())
        foreign = any(e.value.dtype is tf.resource and e.variable is None for e in inputs)
        if graphs or touches_variable(kind):
            is_safe = not foreign or bool(graphs)
        else:
            self.drew |= bool(RANDOM_OPS.match(kind))
            is_safe = not _internals.is_stateful(kind) or bool(
                RANDOM_OPS.match(kind) or _HARMLESS.match(kind)
            )
        if kind.startswith(READS_BATCH):
            raise NoReplay(_FROM_ITERATOR)
        if not is_safe or "PyFunc" in kind:
            reason = f"The step cannot be replayed, since its {kind} may have a side effect."
            raise NoReplay(Obstacle(reason, LOOK))

    def _add(
        self, call: TfCall, role: Role | None, inputs: Sequence[_Held], outputs: Sequence[Any]
    ) -> list[_Held]:
        if len(self.nodes) >= MAX_OPS:
            raise OverflowError(f"it has over {MAX_OPS:,} ops")
        names = [self._latest[e.variable] if e.variable else e.name for e in inputs]
        role = role or self._role_of(call, names)
        prefix = "gradients/" * (role is Role.BACKWARD and "gradient" not in call.name)
        name = self._names.unique(prefix + (call.name or _eager_name(call.kind, call.stack)))
        made = [
            _Held(
                ""
                if each.dtype in (tf.resource, tf.variant)
                else name + f":{n}" * (len(outputs) > 1),
                each,
            )
            for n, each in enumerate(outputs)
        ]
        attributes = {
            key: str(v)[:MAX_ATTRIBUTE_TEXT] for key, v in _settings(call).items() if key != "value"
        }
        if role is Role.COLLECTIVE:
            attributes[Attribute.PHASE] = "backward"
        shown = [each for each in made if each.name]
        for each in shown:
            self._roles[each.name] = role
            self._into.add(each.name, each.value, each.value.shape.num_elements() * 4)
        tensors = [output_of(each.name, each.value) for each in shown]
        read = () if role is Role.INPUT else list(filter(None, names))
        self.nodes.append(Node(name, call.kind, role, read, tensors, (), call.stack, attributes))
        return made

    def _role_of(self, call: TfCall, inputs: Sequence[str]) -> Role:
        roles = {self._roles.get(name) for name in inputs}
        if call.backward or (Role.BACKWARD in roles and call.kind in ("AddN", *_ALL_REDUCE)):
            return Role.BACKWARD
        return Role.FORWARD if roles.isdisjoint((Role.BACKWARD, Role.UPDATE)) else Role.UPDATE


def _settings(call: TfCall) -> dict[str, Any]:
    return dict(zip(call.attrs[::2], call.attrs[1::2], strict=True))


def _constant(call: TfCall) -> Any:
    settings = _settings(call)
    return tf.constant(tf.make_ndarray(settings["value"]), settings["dtype"])


def _writes(graph: Any) -> bool:
    ops = graph.get_operations()
    return any(writes_variable(op.type) or any(map(_writes, graphs_called(op))) for op in ops)


def _scope_of(call: TfCall) -> str:
    return re.sub(r"/?(Stateful)?PartitionedCall(_\d+)?$", "", call.name)


def _eager_name(kind: str, stack: Sequence[Location]) -> str:
    """An eager op is filed under the script's function that made it."""
    function = next((at.function for at in stack if not at.function.startswith(("<", "__"))), "")
    return f"{function}/{kind}".lstrip("/")


def _is_same(array: Any, tensor: Any) -> bool:
    """An eager step converts a numpy argument by itself, each time that it uses one."""
    if array.shape != tensor.shape or not tensor.dtype.is_numeric or array.dtype.kind not in "biuf":
        return False
    return np.array_equal(array.astype(tensor.dtype.as_numpy_dtype), tensor.numpy(), equal_nan=True)
