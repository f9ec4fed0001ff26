"""The one place where an op is declared: its kernel, its shapes, its gradient and its traits."""

from collections.abc import Sequence
from typing import Any

from stepgate.graph.base.dtypes import DType
from stepgate.graph.framework.building import add_op, declare
from stepgate.graph.framework.constants import convert_alike, convert_to_tensor
from stepgate.graph.framework.default_graph import graph_of
from stepgate.graph.framework.graph import Operand, Operation, OpKind, Tensor

Spec = tuple[DType, Any]


def like_input(x: Tensor, *others: Tensor, **attrs: Any) -> Spec:
    """Infer one output with the type and shape of the first input."""
    return x.dtype, x.shape


def _reference_to(value: Any) -> Tensor:
    """Return the tensor through which an op holds a variable."""
    if isinstance(value, Operand) and value.op.type == "VariableV2":
        return value.op.outputs[0]
    raise TypeError(f"Expected a tf.Variable, but got {value!r}; only a variable can be changed.")


class OpDef(OpKind):
    """A kind of op that can be called on tensors, variables or Python values, to build one."""

    def __call__(self, *inputs: Any, name: str | None = None, **attrs: Any) -> Tensor:
        """Build the op and return its first output."""
        return self.op(*inputs, name=name, **attrs).outputs[0]

    def op(self, *inputs: Any, name: str | None = None, **attrs: Any) -> Operation:
        """Build the op, making constants of the inputs that are not tensors."""
        graph = graph_of(inputs)
        scope = graph.scope_for(name or self.type)
        tensors: Sequence[Tensor] = inputs
        if self.refs or not all(type(value) is Tensor for value in inputs):
            with graph.as_default(), graph.building.using(scope=scope):
                tensors = self._convert(inputs)
        alike = [tensors[index] for index in self._alike(len(tensors))]
        for tensor in alike[1:]:
            if tensor.dtype is not alike[0].dtype:
                raise TypeError(
                    f"Input '{tensor.name}' of '{self.type}' Op has type {tensor.dtype.name} that "
                    f"does not match type {alike[0].dtype.name} of '{alike[0].name}'. Use tf.cast."
                )
        return add_op(graph, self, tensors, attrs, scope[:-1])

    def _alike(self, count: int) -> Sequence[int]:
        if isinstance(self.same_dtype, bool):
            return range(count if self.same_dtype else 0)
        return self.same_dtype

    def _convert(self, inputs: Sequence[Any]) -> list[Tensor]:
        values = [*map(_reference_to, inputs[: self.refs]), *inputs[self.refs :]]
        names = [*self.args, *[None] * len(values)]
        alike = self._alike(len(values))
        converted = convert_alike([values[i] for i in alike], [names[i] for i in alike])
        for index, tensor in zip(alike, converted, strict=True):
            values[index] = tensor
        return [convert_to_tensor(v, name=name) for v, name in zip(values, names, strict=False)]


def defop(type: str, **fields: Any) -> OpDef:
    """Declare a kind of op; `fields` are those of `OpKind`."""
    if ("kernel" in fields) == ("bind" in fields):
        raise ValueError(f"The op type {type} needs either `kernel` or `bind`.")
    traits = ("stateful", "random", "source", "collective", "update", "refs")
    fields["stateful"] = any(fields.get(trait) for trait in traits)
    return declare(OpDef(type, **fields))
