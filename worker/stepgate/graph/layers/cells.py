"""`tf.nn.rnn_cell`: one step of a recurrent network, from an input and a state to the next."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stepgate.graph.base import nest
from stepgate.graph.base.namespace import unsupported
from stepgate.graph.base.shapes import TensorShape
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.layers import lookup
from stepgate.graph.layers.base import ScopedLayer
from stepgate.graph.layers.core import known_size
from stepgate.graph.op_api import ops
from stepgate.graph.variables.variable_scope import variable_scope

CellOutput = tuple[Any, Any]


class LSTMStateTuple(NamedTuple):
    """An LSTM's memory and its last output."""

    c: Any
    h: Any

    @property
    def dtype(self) -> Any:
        return self.c.dtype


class RNNCell(ScopedLayer):
    """A subclass gives `state_size`, `output_size`, and `call(inputs, state)`."""

    state_size: Any
    output_size: Any

    def __call__(self, inputs: Any, state: Any, scope: Any = None) -> Any:
        self._home = self._home or scope
        return super().__call__(inputs, state)

    def zero_state(self, batch_size: Any, dtype: Any) -> Any:
        with name_scope(f"{type(self).__name__}ZeroState"):
            return nest.map_structure(
                lambda size: ops.zeros([batch_size, *TensorShape(size).as_list()], dtype),
                self.state_size,
            )


class _AffineCell(RNNCell):
    """A cell that is made of affine maps of its input and its last output."""

    def __init__(self, units: int, activation: Any, reuse: Any, name: Any, dtype: Any) -> None:
        super().__init__(name=name, dtype=dtype, _reuse=reuse)
        self._units = self.state_size = self.output_size = int(units)
        self._activation = lookup.activation(activation or "tanh")

    def _affine(
        self, shape: TensorShape, prefix: str, gates: int, kernel: Any = None, bias: Any = "zeros"
    ) -> Callable[[Tensor, Tensor], Tensor]:
        rows, columns = known_size(self, shape, -1) + self.output_size, gates * self._units
        weights = self.add_weight(f"{prefix}kernel", [rows, columns], initializer=kernel)
        biases = self.add_weight(f"{prefix}bias", [columns], initializer=bias)
        return lambda x, h: ops.nn.bias_add(ops.matmul(ops.concat([x, h], 1), weights), biases)


class BasicRNNCell(_AffineCell):
    def __init__(
        self,
        num_units: int,
        activation: Any = None,
        reuse: Any = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(num_units, activation, reuse, name, dtype)

    def build(self, input_shape: TensorShape) -> None:
        self._mix = self._affine(input_shape, "", 1)

    def call(self, inputs: Tensor, state: Any = None) -> CellOutput:
        output = self._activation(self._mix(inputs, state))
        return output, output


class GRUCell(_AffineCell):
    def __init__(
        self,
        num_units: int,
        activation: Any = None,
        reuse: Any = None,
        kernel_initializer: Any = None,
        bias_initializer: Any = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(num_units, activation, reuse, name, dtype)
        self._starts = kernel_initializer, bias_initializer

    def build(self, input_shape: TensorShape) -> None:
        kernel, bias = self._starts
        self._gates = self._affine(input_shape, "gates/", 2, kernel, bias or "ones")
        self._candidate = self._affine(input_shape, "candidate/", 1, kernel, bias or "zeros")

    def call(self, inputs: Tensor, state: Any = None) -> CellOutput:
        reset, kept = ops.split(ops.sigmoid(self._gates(inputs, state)), 2, 1)
        candidate = self._activation(self._candidate(inputs, reset * state))
        output = kept * state + (1 - kept) * candidate
        return output, output


def _clipped(values: Tensor, limit: float | None) -> Any:
    return values if limit is None else ops.clip_by_value(values, -limit, limit)


class LSTMCell(_AffineCell):
    def __init__(
        self,
        num_units: int,
        use_peepholes: bool = False,
        cell_clip: float | None = None,
        initializer: Any = None,
        num_proj: int | None = None,
        proj_clip: float | None = None,
        num_unit_shards: int | None = None,
        num_proj_shards: int | None = None,
        forget_bias: float = 1.0,
        state_is_tuple: bool = True,
        activation: Any = None,
        reuse: Any = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        unsupported("LSTMCell", num_unit_shards=num_unit_shards, num_proj_shards=num_proj_shards)
        super().__init__(num_units, activation, reuse, name, dtype)
        self._peeps, self._projects, self._as_tuple = use_peepholes, bool(num_proj), state_is_tuple
        self._cell_clip, self._proj_clip = cell_clip, proj_clip
        self._start, self._forget_bias = initializer, forget_bias
        self.output_size = num_proj or self._units
        sizes = LSTMStateTuple(self._units, self.output_size)
        self.state_size = sizes if state_is_tuple else sum(sizes)

    def build(self, input_shape: TensorShape) -> None:
        self._gates = self._affine(input_shape, "", 4, self._start)
        self._peepholes = {
            gate: self.add_weight(f"w_{gate}_diag", [self._units], None, self._start)
            for gate in ("fio" if self._peeps else "")
        }
        if self._projects:
            shape = [self._units, self.output_size]
            self._projection = self.add_weight("projection/kernel", shape, None, self._start)

    def _gate(self, gate: str, logits: Tensor, memory: Tensor) -> Tensor:
        return ops.sigmoid(logits + self._peepholes[gate] * memory if self._peeps else logits)

    def call(self, inputs: Tensor, state: Any = None) -> CellOutput:
        c, h = state if self._as_tuple else ops.split(state, [self._units, self.output_size], 1)
        admit, candidate, forget, show = ops.split(self._gates(inputs, h), 4, 1)
        kept = self._gate("f", forget + self._forget_bias, c) * c
        admitted = self._gate("i", admit, c) * self._activation(candidate)
        c = _clipped(kept + admitted, self._cell_clip)
        h = self._gate("o", show, c) * self._activation(c)
        if self._projects:
            h = _clipped(ops.matmul(h, self._projection), self._proj_clip)
        return h, LSTMStateTuple(c, h) if self._as_tuple else ops.concat([c, h], 1)


class BasicLSTMCell(LSTMCell):
    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        state_is_tuple: bool = True,
        activation: Any = None,
        reuse: Any = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(
            num_units,
            forget_bias=forget_bias,
            state_is_tuple=state_is_tuple,
            activation=activation,
            reuse=reuse,
            name=name,
            dtype=dtype,
        )


class MultiRNNCell(RNNCell):
    """Cells stacked, each reading the output of the one below."""

    def __init__(self, cells: Sequence[Any], state_is_tuple: bool = True) -> None:
        if not isinstance(cells, list | tuple) or not cells:
            raise ValueError("MultiRNNCell needs a list of at least one cell.")
        unsupported("MultiRNNCell", state_is_tuple=None if state_is_tuple else False)
        super().__init__()
        self._cells = list(cells)
        self.state_size = tuple(cell.state_size for cell in cells)
        self.output_size = cells[-1].output_size

    def zero_state(self, batch_size: Any, dtype: Any) -> Any:
        with name_scope("MultiRNNCellZeroState"):
            return tuple(cell.zero_state(batch_size, dtype) for cell in self._cells)

    def call(self, inputs: Any, state: Any = None) -> CellOutput:
        if not isinstance(state, list | tuple) or len(state) != len(self._cells):
            raise ValueError(f"Expected a tuple of {len(self._cells)} states, but got {state}.")
        states = []
        for index, cell in enumerate(self._cells):
            with variable_scope(f"cell_{index}"):
                inputs, following = cell(inputs, state[index])
            states.append(following)
        return inputs, tuple(states)


class _Wrapper(RNNCell):
    """Changes what goes into a cell or comes out. It adds no scope to the variables' names."""

    def __init__(self, cell: Any) -> None:
        super().__init__()
        self.wrapped_cell = checked_cell(cell)
        self.state_size, self.output_size = cell.state_size, cell.output_size

    def zero_state(self, batch_size: Any, dtype: Any) -> Any:
        return self.wrapped_cell.zero_state(batch_size, dtype)


class DropoutWrapper(_Wrapper):
    def __init__(
        self,
        cell: Any,
        input_keep_prob: Any = 1.0,
        output_keep_prob: Any = 1.0,
        state_keep_prob: Any = 1.0,
        variational_recurrent: bool = False,
        input_size: Any = None,
        dtype: Any = None,
        seed: int | None = None,
    ) -> None:
        unsupported("DropoutWrapper", variational_recurrent=variational_recurrent or None)
        super().__init__(cell)
        self._keep = input_keep_prob, output_keep_prob, state_keep_prob
        self._seed = seed

    def _dropped(self, values: Any, keep: Any) -> Any:
        if isinstance(values, LSTMStateTuple):  # Dropping an LSTM's memory would defeat it.
            return values._replace(h=self._dropped(values.h, keep))
        if isinstance(values, list | tuple):
            return nest.pack_as(values, nest.flatten([self._dropped(v, keep) for v in values]))
        if self._seed is not None:
            self._seed += 1  # Ops with one seed would all drop the same units.
        return ops.nn.dropout(values, keep, seed=self._seed)

    def __call__(self, inputs: Any, state: Any, scope: Any = None) -> CellOutput:
        of_input, of_output, of_state = self._keep
        output, state = self.wrapped_cell(self._dropped(inputs, of_input), state, scope)
        return self._dropped(output, of_output), self._dropped(state, of_state)


class ResidualWrapper(_Wrapper):
    def __init__(self, cell: Any, residual_fn: Callable[[Any, Any], Any] | None = None) -> None:
        super().__init__(cell)
        self._join = residual_fn or (lambda *both: nest.map_together(ops.add, *both))

    def __call__(self, inputs: Any, state: Any, scope: Any = None) -> CellOutput:
        output, state = self.wrapped_cell(inputs, state, scope)
        return self._join(inputs, output), state


def checked_cell(cell: Any) -> Any:
    if isinstance(cell, type) or not callable(cell) or not hasattr(cell, "state_size"):
        raise TypeError(f"Expected an RNNCell, but got {cell!r}. Stack a list with MultiRNNCell.")
    return cell
