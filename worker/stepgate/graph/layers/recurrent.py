"""Running a cell along a sequence: unrolled, or in a loop whose length each run decides."""

from collections.abc import Callable, Sequence
from typing import Any

from stepgate.graph.base import dtypes, nest
from stepgate.graph.control.functional import walk
from stepgate.graph.framework.constants import convert_to_tensor
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.layers.cells import checked_cell
from stepgate.graph.op_api import ops
from stepgate.graph.ops.basic import zeros_like
from stepgate.graph.ops.shaping import length
from stepgate.graph.variables.variable_scope import get_variable_scope, variable_scope


def _first_state(cell: Any, given: Any, dtype: Any, batch_size: Any) -> Any:
    checked_cell(cell)
    if given is not None:
        return nest.map_structure(convert_to_tensor, given)
    if dtype is None:
        raise ValueError("If no initial_state is provided, dtype must be specified.")
    return cell.zero_state(batch_size, dtype)


def _step(cell: Any, inputs: Any, state: Any, time: Any, lengths: Any) -> tuple[Any, Any]:
    """Return the next state and the output. An ended sequence keeps its state and gives zeros."""
    output, following = cell(inputs, state)
    nest.map_together(lambda new, old: new.set_shape(old.shape), following, state)
    if lengths is None:
        return following, output
    going = ops.to_int32(lengths) > time
    return (
        nest.map_together(lambda new, old: ops.where(going, new, old), following, state),
        nest.map_structure(lambda part: ops.where(going, part, zeros_like(part)), output),
    )


def static_rnn(
    cell: Any,
    inputs: Sequence[Any],
    initial_state: Any = None,
    dtype: Any = None,
    sequence_length: Any = None,
    scope: Any = None,
) -> tuple[list[Any], Any]:
    """Return the output for each of a list of batches, and the last state."""
    if not isinstance(inputs, list | tuple) or not inputs:
        raise TypeError("`inputs` must be a list with one batch for each step; use tf.unstack.")
    with variable_scope(scope or "rnn"):
        batch_size = length(convert_to_tensor(nest.flatten(inputs)[0]), 0)
        state, outputs = _first_state(cell, initial_state, dtype, batch_size), []
        for time, batch in enumerate(inputs):
            state, output = _step(cell, batch, state, time, sequence_length)
            outputs.append(output)
            get_variable_scope().reuse_variables()
        return outputs, state


def _time_for_batch(x: Tensor) -> Tensor:
    rank = x.shape.with_rank_at_least(2).rank
    rest = ops.range(2, ops.rank(x) if rank is None else rank)
    return ops.transpose(x, ops.concat([[1, 0], rest], 0))


def dynamic_rnn(
    cell: Any,
    inputs: Any,
    sequence_length: Any = None,
    initial_state: Any = None,
    dtype: Any = None,
    parallel_iterations: int | None = None,
    swap_memory: bool = False,
    time_major: bool = False,
    scope: Any = None,
) -> tuple[Any, Any]:
    """Return the outputs for inputs of shape [batch, time, ...], and the last state."""
    swapped: Callable[[Any], Tensor] = convert_to_tensor if time_major else _time_for_batch
    with variable_scope(scope or "rnn"):
        steps = nest.map_structure(lambda x: swapped(convert_to_tensor(x)), inputs)
        first = nest.flatten(steps)[0]
        state = _first_state(cell, initial_state, dtype, length(first, 1))
        output_type = dtype or nest.flatten(state)[0].dtype
        state, outputs = walk(
            lambda state, row: _step(cell, row[1], state, row[0], sequence_length),
            (ops.range(length(first, 0), dtype=dtypes.int32), steps),
            state,
            nest.map_structure(lambda size: output_type, cell.output_size),
        )
        return nest.map_structure(swapped, outputs), state


def _backwards(sequences: Any, lengths: Any, time_axis: int) -> Any:
    def reverse(x: Any) -> Tensor:
        if lengths is None:
            return ops.reverse(x, [time_axis])
        return ops.reverse_sequence(x, lengths, time_axis, 1 - time_axis)

    return nest.map_structure(reverse, sequences)


def bidirectional_dynamic_rnn(
    cell_fw: Any,
    cell_bw: Any,
    inputs: Any,
    sequence_length: Any = None,
    initial_state_fw: Any = None,
    initial_state_bw: Any = None,
    dtype: Any = None,
    parallel_iterations: int | None = None,
    swap_memory: bool = False,
    time_major: bool = False,
    scope: Any = None,
) -> tuple[Any, Any]:
    """Return the outputs of both directions, and both last states."""

    def run(cell: Any, x: Any, state: Any, side: str) -> Any:
        return dynamic_rnn(cell, x, sequence_length, state, dtype, None, False, time_major, side)

    along = sequence_length, 0 if time_major else 1
    with variable_scope(scope or "bidirectional_rnn"):
        ahead, state_fw = run(cell_fw, inputs, initial_state_fw, "fw")
        behind, state_bw = run(cell_bw, _backwards(inputs, *along), initial_state_bw, "bw")
        return (ahead, _backwards(behind, *along)), (state_fw, state_bw)


def static_bidirectional_rnn(
    cell_fw: Any,
    cell_bw: Any,
    inputs: Sequence[Any],
    initial_state_fw: Any = None,
    initial_state_bw: Any = None,
    dtype: Any = None,
    sequence_length: Any = None,
    scope: Any = None,
) -> tuple[list[Tensor], Any, Any]:
    """Return each step's two outputs side by side, and both last states."""

    def reverse(steps: Sequence[Any]) -> list[Tensor]:
        return ops.unstack(_backwards(ops.stack(steps), sequence_length, 0), len(steps))

    with variable_scope(scope or "bidirectional_rnn"):
        shared = dtype, sequence_length
        ahead, state_fw = static_rnn(cell_fw, inputs, initial_state_fw, *shared, "fw")
        behind, state_bw = static_rnn(cell_bw, reverse(inputs), initial_state_bw, *shared, "bw")
        pairs = zip(ahead, reverse(behind), strict=True)
        return [ops.concat(pair, 1) for pair in pairs], state_fw, state_bw
