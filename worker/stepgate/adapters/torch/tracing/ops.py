"""Write one micro-batch's ops to a trace, as the capture names them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from stepgate.adapters.torch.capture.recorder import OpRecorder, dense
from stepgate.adapters.torch.capture.records import Op, Result, Value
from stepgate.adapters.torch.distributed.shards import Weight
from stepgate.adapters.torch.sites import Stack
from stepgate.adapters.torch.tensors import dtype_name, tensors_in
from stepgate.adapters.torch.tracing.sketches import sketch_tensor
from stepgate.agent.trace_writer import LateSketch, TraceWriter
from stepgate_common.frame import Attribute, Node, Role
from stepgate_common.traces.sketch import epsilon_of
from stepgate_protos.v1 import trace_pb2 as pb

_TF32 = 2.0**-10
_MATRIX_KERNELS = ("mm", "attention", "rnn")


class OpWriter:
    """Its methods run where no mode can see them."""

    def __init__(
        self, writer: TraceWriter, micro_batch: int, weight: Callable[[Weight], int]
    ) -> None:
        self.first = writer.count
        self.trains = False
        """Whether a backward pass has begun. If none does, these ops are no part of the step."""
        self.backward_stack: Stack = ()
        self._writer, self._micro_batch, self._weight = writer, micro_batch, weight
        self._numbers: dict[str, int] = {}
        self._sketches: dict[int, LateSketch | None] = {}
        self._forward: dict[int, tuple[int, str, int]] = {}
        """By a node's id: its first result, and the call of the module that it is in."""
        self._calls = Counter[str]()
        self._open: list[tuple[str, int]] = []

    def numbers_of(self, values: Iterable[Value]) -> Iterator[int]:
        for value in values:
            if value.variable is not None:
                yield self._weight(value.variable)
            elif (number := self._numbers.get(value.name or value.shown_in)) is not None:
                yield number
            elif value.parts:
                yield from dict.fromkeys(self.numbers_of(value.parts))

    def module_called(self, path: str) -> None:
        """A wrapper has the path of the module in it, and the two are one call."""
        if not self._open or self._open[-1][0] != path:
            self._calls[path] += 1
        self._open.append((path, self._calls[path]))

    def module_returned(self, records: OpRecorder, result: Any, stack: Stack) -> None:
        path, call = self._open.pop()
        if self._writer.is_full or (path, call) in self._open[-1:]:
            return
        for place, tensor in enumerate(tensors_in(result)):
            value = None if (plain := dense(tensor)) is None else records.memory.find(plain)
            for number in list(self.numbers_of([value] if value else ()))[:1]:
                self._writer.add(
                    pb.TENSOR_ROLE_OUTPUT,
                    path or "the model",
                    lambda number=number: (late := self._sketches.get(number)) and late(),  # type: ignore[misc]
                    inputs=[number],
                    stack=stack,
                    module=path,
                    call=call,
                    op="output",
                    output=place,
                    micro_batch=self._micro_batch,
                )

    def named(self, records: OpRecorder, op: Op, node: Node, results: Sequence[Result]) -> None:
        role = _role_of(node, results)
        if node.type == "Loss":
            self.trains, self.backward_stack = True, node.stack
        if self._writer.is_full and role != pb.TENSOR_ROLE_LOSS:
            return
        inputs = list(self.numbers_of(op.given))
        if node.type == "Name" and inputs:
            self._numbers[node.name] = inputs[0]
            return
        inputs += [
            self._weight(records.variables[name]) for name in op.links if name in records.variables
        ]
        outside = None, *(self._open[-1] if self._open else ("", 0))
        forward, module, call = self._forward.get(id(op.forward), outside)
        is_compiled = node.type == "Compiled code" or "Compiled" in node.type
        for place, (_, plain, value, _) in enumerate(results):
            number = self._numbers[value.name] = self._writer.add(
                role,
                value.name,
                inputs=inputs,
                stack=node.stack,
                settings=_settings_of(op) if role == pb.TENSOR_ROLE_FORWARD else None,
                module=module,
                call=call,
                op="compiled" if node.type == "Compiled code" else node.type,
                output=place,
                micro_batch=self._micro_batch,
                forward=forward,
                epsilon=_epsilon_of(op, plain, is_compiled),
                random=any(kernel.draws for kernel in op.kernels),
                opaque=is_compiled,
                received=any(Attribute.SENDER in (k.settings or ()) for k in op.kernels),
            )
            if not place and role != pb.TENSOR_ROLE_BACKWARD:
                self._forward[id(node)] = number, module, call
            # A backward op that runs no kernel only changes the shape of its gradient.
            computes = role != pb.TENSOR_ROLE_BACKWARD or op.kernels or is_compiled
            if computes and not value.is_empty:
                records.memory.when_filled(plain, self._sketching(number, plain, value))

    def _sketching(self, number: int, plain: Tensor, value: Value) -> Callable[[], None]:
        def sketch() -> None:
            self._sketches[number] = sketch_tensor(plain, value.shard)
            self._writer.fill(number, self._sketches[number])

        return sketch


def _role_of(node: Node, results: Sequence[Result]) -> "pb.TensorRole":
    if node.type in ("Input", "Unrecorded code"):
        return pb.TENSOR_ROLE_INPUT
    if node.type == "Loss" and all(tensor.numel() == 1 for tensor, _, _, _ in results):
        return pb.TENSOR_ROLE_LOSS
    backward = node.name.startswith(("backward/", "recomputed/")) or node.role is Role.BACKWARD
    return pb.TENSOR_ROLE_BACKWARD if backward else pb.TENSOR_ROLE_FORWARD


def _settings_of(op: Op) -> dict[str, str]:
    """One on which the op's kernels differ is part of a formula, and no setting."""
    pairs = {pair for kernel in op.kernels for pair in kernel.constants}
    counts = Counter(name for name, _ in pairs)
    return {name: text for name, text in pairs if counts[name] == 1}


def _epsilon_of(op: Op, result: Tensor, is_compiled: bool) -> float:
    dtypes = {value.dtype for kernel in op.kernels for value in kernel.made}
    found = [epsilon_of(dtype_name(each)) for each in dtypes]
    kinds = " ".join(kernel.kind for kernel in op.kernels)
    if is_compiled and op.autocast is not None:
        found.append(epsilon_of(dtype_name(op.autocast)))
    if result.dtype is torch.float32:
        multiplies = is_compiled or any(word in kinds for word in _MATRIX_KERNELS)
        found += [_TF32] * (multiplies and _uses_tf32("matmul", result))
        found += [_TF32] * ((is_compiled or "conv" in kinds) and _uses_tf32("conv", result))
    return max(found, default=0.0)


def _uses_tf32(kind: str, result: Tensor) -> bool:
    """From PyTorch 2.9, the older flags raise once the newer ones have been set."""
    if not result.is_cuda:
        return False
    backends = torch.backends
    newer = backends.cuda.matmul if kind == "matmul" else getattr(backends.cudnn, "conv", None)
    if (precision := getattr(newer, "fp32_precision", None)) is not None:
        return bool(precision == "tf32")
    return bool((backends.cuda.matmul if kind == "matmul" else backends.cudnn).allow_tf32)
