"""The trace: a summary of every kernel's results, taken at the dispatcher.

It only observes, so it can follow a live step as well as a replay. A function mode above the
dispatcher, and hooks on autograd's nodes, say which op each kernel belongs to.
"""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.capture import backward, kernels
from stepgate.adapters.torch.capture.recorder import OpRecorder, dense
from stepgate.adapters.torch.capture.records import Kernel, Op, Value
from stepgate.adapters.torch.capture.settings import AUTOCAST_DEVICES
from stepgate.adapters.torch.capture.summaries import Summary
from stepgate.adapters.torch.capture.values import Values
from stepgate.adapters.torch.context import context
from stepgate.adapters.torch.distributed import collectives
from stepgate.adapters.torch.modes import (
    Args,
    FunctionMode,
    KernelMode,
    Kwargs,
    caller,
    hide_frames,
    name_of,
    relay,
    without_modes,
    written,
)
from stepgate.adapters.torch.names import ModelNames, parameters_in
from stepgate.adapters.torch.sites import Stack, is_sharding_code, stack_at
from stepgate.adapters.torch.tensors import tensors_in
from stepgate_common.frame import Attribute, Node, Role

MAX_OPS = 200_000

_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_NOT_OPS = frozenset({"grad", "_grad", "_base", "requires_grad", "requires_grad_", "deepcopy"})
_MASK_MAKERS = frozenset({"tensor", "as_tensor", "new_tensor"})
_KINDS = {
    "LinearFunctionForZeroStage3": "linear",
    "_ToTorchTensor": "to_local",
    "_FromTorchTensor": "from_local",
    "Redistribute": "redistribute",
}

RunKernel = Callable[[Any, Args, Kwargs], Any]


def is_opaque(module: nn.Module) -> bool:
    """Whether looking inside a module is impossible, or would change what it computes."""
    if isinstance(module, _FAST_PATHS):
        return not module.training
    return isinstance(module, torch.jit.ScriptModule)


def _autocast_type() -> Any:
    devices = filter(torch.is_autocast_enabled, AUTOCAST_DEVICES)
    return next(map(torch.get_autocast_dtype, devices), None)


class _Functions(FunctionMode):
    def __init__(self, trace: "Trace") -> None:
        super().__init__()
        self._trace = ref(trace)

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        trace, frame = self._trace(), caller()
        try:
            if trace is None:
                return relay(frame)(func, args, kwargs or {})
            return trace.function(func, args, kwargs or {}, frame)
        except BaseException as error:
            hide_frames(error, 3)
            raise


class _Kernels(KernelMode):
    def __init__(self, trace: "Trace") -> None:
        super().__init__()
        self._trace = ref(trace)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        trace = self._trace()
        with _internals.functions_disabled():
            if trace is None or _internals.is_faking():
                return func(*args, **kwargs or {})
            if any(map(_internals.is_wrapper_type, types)) and isinstance(func, _internals.Kernel):
                trace.guarded(trace.read_arguments)
                # A DTensor then runs the kernel on its shard, under this mode.
                return NotImplemented
            return trace.kernel(func, args, kwargs or {})


class _Thread(threading.local):
    """Where one thread is. On an accelerator, backward ops run on the device's own thread."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self.open: list[Op | None] = []
        """The ops that have begun. None stands for a sharding library's own work."""
        self.backward_stack: Stack = ()


class Trace:
    """One micro-batch, or several whose forward and backward passes overlap."""

    def __init__(
        self,
        names: ModelNames,
        values: Values,
        *,
        report: Callable[[Node], None] | None = None,
        on_fault: Callable[[Exception], None] | None = None,
        run_kernel: RunKernel | None = None,
    ) -> None:
        """A live trace has `on_fault`, and `report` hears of each op. A replay has `run_kernel`."""
        self.records = OpRecorder(names, values, replayed=run_kernel is not None)
        self.records.on_gradient = partial(backward.weakly, ref(self), backward.note_gradient)
        self.current: dict[str, Tensor] = {}
        """The running job's own tensors from the op being reported, which may be replaced."""
        self.losses: list[str] = []
        self.outputs: list[Value] = []
        """What the last model returned."""
        self.notes: list[str] = []
        self.has_compiled = self.closed = False
        self.is_whole = True
        """False if it began in the middle of a micro-batch, or missed a part of one."""
        self.is_retained = False
        """Whether its last backward pass kept the graph for another."""
        self.outer_stack: Stack = ()
        """In a replay, the lines that made the taped call."""
        self.stack_limit: FrameType | None = None
        """In a replay, the frame above which the real stack means nothing."""
        self.on_op: Callable[[Node, Sequence[Tensor]], None] | None = None
        self.functions, self.kernels = _Functions(self), _Kernels(self)
        self._report, self._on_fault, self._run_kernel = report, on_fault, run_kernel
        self.here = _Thread()
        self._compiled = 0
        self._outer_pass = _internals.backward_pass() if run_kernel else -1
        self._models = Counter[int]()
        self._model_call = 0
        self._stacks: dict[Stack, Stack] = {}

    def close(self) -> None:
        self.closed, self.stack_limit = True, None
        self.records.close()

    @contextmanager
    def active(self, *, functions: bool = True) -> Iterator[None]:
        before, depth, modules = context.trace, len(self.here.open), len(self.here.modules)
        context.trace = self
        self.kernels.on()
        # Inside its own handler a mode is off, and PyTorch puts it back afterwards.
        was_on = self.functions.off()
        if functions or was_on:
            self.functions.on()
        try:
            yield
        finally:
            del self.here.open[depth:], self.here.modules[modules:]
            if before is not self:
                self.off()
            elif not was_on:
                self.functions.off()
            context.trace = before if context.trace is self else context.trace

    def off(self) -> None:
        self.functions.off()
        self.kernels.off()

    def guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        """Do some of our own work, unseen by any mode. In a live step it must not raise."""
        if self.closed:
            return None
        try:
            with _internals.unobserved():
                return action(*args)
        except Exception as error:
            if self._on_fault is None:
                raise
            self.close()
            self._on_fault(error)
            return None

    # Ops.

    def function(self, func: Any, args: Args, kwargs: Kwargs, frame: FrameType) -> Any:
        """Call a torch function, as one op."""
        return self._call(relay(frame), func, args, kwargs, frame, opaque=False)

    def module(self, call: Any, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """Call a module: under its own path, or as one op if it cannot be looked into."""
        known = id(module) in self.records.paths
        self.here.modules += [module] * known
        writer, result = self.records.writer if known and not self.in_backward else None, None
        if writer is not None:
            writer.module_called(self._path)
        try:
            if not is_opaque(module):
                result = call(module, *args, **kwargs)
                return result
            was_on = self.functions.off()
            try:
                result = self.custom(call, module, args, kwargs)
                return result
            finally:
                if was_on:
                    self.functions.on()
        finally:
            if writer is not None:
                stack = self._stack(sys._getframe(1))
                self.guarded(writer.module_returned, self.records, result, stack)
            del self.here.modules[len(self.here.modules) - known :]

    def custom(self, call: Any, target: Any, args: Args, kwargs: Kwargs) -> Any:
        """Apply a custom autograd function as one op, unless it is a checkpoint."""
        if "Checkpoint" in name_of(target) and not isinstance(target, nn.Module):
            result = call(target, *args, **kwargs)
            self.guarded(backward.follow_checkpoint, self, result)
            return result
        frame = sys._getframe(2)
        return self._call(
            lambda t, a, k: call(t, *a, **k), target, args, kwargs, frame, opaque=True
        )

    def compiled(self, call: Any, args: Args, kwargs: Kwargs) -> Any:
        """Call compiled code. A live step shows only its boundary; a replay runs it as written."""
        self.has_compiled = True
        op, first = self.records.begin(Role.FORWARD, frame=sys._getframe(2)), 2**63
        if self.records.replayed:
            self._compiled += 1
            try:
                result = call(*args, **kwargs)
            finally:
                self._compiled -= 1
            op.arguments = (result,)
        else:
            op.arguments, op.is_opaque = (args, kwargs), True
            op.autocast = _autocast_type()
            self.guarded(self._before_compiled, op)
            first, on = (
                _internals.next_sequence_number(),
                (self.functions.off(), self.kernels.off()),
            )
            try:
                result = call(*args, **kwargs)
            finally:
                if on[0] and context.trace is self:
                    self.functions.on()
                if on[1] and context.trace is self:
                    self.kernels.on()
        if made := list(tensors_in(result)):
            self.guarded(self._end, op, "compiled", made, first)
            self.tell()
        return result

    def _before_compiled(self, op: Op) -> None:
        self.records.read_arguments(op, self.current_module)
        op.links = self.records.hook_variables(f"{path}." if (path := self._path) else "")

    def _call(
        self, call: Any, func: Any, args: Args, kwargs: Kwargs, frame: FrameType, *, opaque: bool
    ) -> Any:
        stack = self.here.open
        outer = stack[-1] if stack else None
        if self.closed or (stack and outer is None):
            return call(func, args, kwargs)
        depth, op, result = len(stack), None, None
        if is_sharding_code(frame):
            op = self.guarded(self._begin_sharding, args, kwargs, frame)
            stack.append(op)
        elif outer and not (outer.role is Role.BACKWARD and torch.is_grad_enabled()):
            if outer.is_opaque:  # Its kernels can still name their weights and their lines.
                outer.arguments, outer.frame = (outer.arguments, args, kwargs), frame
            return call(func, args, kwargs)
        else:
            weights = parameters_in(func) if isinstance(func, nn.Module) else ()
            op = self.records.begin(Role.FORWARD, (args, kwargs, weights), frame)
            op.is_opaque = opaque
            op.fills = kernels.spells_infinity(
                (*args, *kwargs.values()), look_inside=name_of(func) in _MASK_MAKERS
            )
            stack.append(op)
        first = _internals.next_sequence_number()
        try:
            result = call(func, args, kwargs)
            return result
        finally:
            del stack[depth:]
            if op is not None:
                op.frame = frame
                self.guarded(self._returned, op, func, args, kwargs, result, first)
                self.tell()

    def _begin_sharding(self, args: Args, kwargs: Kwargs, frame: FrameType) -> Op | None:
        """Of a sharding library's work, only what it does to the model's activations is an op."""
        for tensor in () if self.in_backward else tensors_in((args, kwargs)):
            value = None if (plain := dense(tensor)) is None else self.records.memory.find(plain)
            if value is not None and value.variable is None:
                return self.records.begin(Role.COLLECTIVE, (args, kwargs), frame)
        return None

    def _returned(
        self, op: Op, func: Any, args: Args, kwargs: Kwargs, result: Any, first: int
    ) -> None:
        target, kind = written(func, args, kwargs), name_of(func)
        made = list(tensors_in(result)) or op.filled or list(tensors_in(target)) * bool(op.kernels)
        if not op.kernels:
            given = {id(tensor) for tensor in tensors_in((args, kwargs))} if made else ()
            # Such as dropout in evaluation, or a cast to the same type.
            idle = all(id(tensor) in given for tensor in made)
            if idle or kind in _NOT_OPS or op.role is Role.COLLECTIVE:
                return
        op.role = Role.FORWARD
        self._end(op, _KINDS.get(kind, kind), made, first)

    def _end(self, op: Op, kind: str, made: Sequence[Tensor], first: int) -> None:
        records, path = self.records, self._path
        if len(records.ops) >= MAX_OPS:
            self.notes.append(f"Only the first {MAX_OPS:,} ops are shown.")
            return self.close()
        op.prepares = records.preparing and not self.here.modules
        records.read_arguments(op, self.current_module)
        op.prepares &= records.preparing
        name = f"{path}/{kind}" if path else kind
        if self.in_backward and (torch.is_grad_enabled() or self.here.modules):
            name = backward.RECOMPUTED + name
        elif self.in_backward:  # A gradient hook's.
            name, op.role = f"backward/{name}", Role.BACKWARD
        node = self.node_for(op, name, "Compiled code" if kind == "compiled" else kind)
        node.stack = self._stack(op.frame)
        self.finish(op, node, made)
        backward.follow_op(self, node, made, first)

    def node_for(self, op: Op, name: str, kind: str) -> Node:
        node = Node(name, kind, op.role, fills=op.fills or any(k.fills for k in op.kernels))
        settings = {key: text for k in op.kernels for key, text in (k.settings or {}).items()}
        if len(op.kernels) > 1:
            settings = {key: text for key, text in settings.items() if key == "ignore_index"}
        elif op.kernels and op.kernels[0].is_collective:
            phase = "backward" if self.in_backward else "forward"
            node.role, node.type = Role.COLLECTIVE, op.kernels[0].kind
            settings[Attribute.PHASE] = phase
        if node.fills and not op.given:
            node.role = Role.CONSTANT
        if self._compiled:
            settings[Attribute.COMPILED] = "yes"
        if self._model_call:
            settings[Attribute.CALL] = str(self._model_call)
        node.attributes = settings
        return node

    def finish(self, op: Op, node: Node, made: Sequence[Tensor]) -> None:
        self.records.finish(op, node, made)
        if self.on_op is not None:
            self.on_op(node, made)

    def tell(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Report the new ops. Return the last one's tensors, before and after any `set`."""
        untold, self.records.untold = self.records.untold, []
        made: Sequence[Tensor] = ()
        now = made
        for node, made in untold if self._report and not self.closed else ():
            assert self._report is not None
            self.current = {output.name: t for output, t in zip(node.outputs, made, strict=False)}
            try:
                with without_modes(kernels=True):
                    self._report(node)
                now = list(self.current.values())
            finally:
                self.current = {}
        return made, now

    @property
    def current_module(self) -> nn.Module | None:
        return self.here.modules[-1] if self.here.modules else None

    @property
    def _path(self) -> str:
        return self.records.paths.get(id(self.current_module), "")

    @property
    def in_backward(self) -> bool:
        """A replay may itself have begun at a stop inside a backward pass."""
        return _internals.backward_pass() != self._outer_pass

    def count_call(self, model: nn.Module) -> None:
        self._model_call = self._models[id(model)]
        self._models[id(model)] += 1

    def has_called(self, model: nn.Module) -> bool:
        return id(model) in self._models

    def _stack(self, frame: FrameType | None) -> Stack:
        stack = stack_at(frame, self.stack_limit) + self.outer_stack
        return self._stacks.setdefault(stack, stack)

    # Kernels.

    def kernel(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        schema, stack = kernels.schema_of(func), self.here.open
        seen = None
        if not self.closed and not (schema and schema.passes) and (not stack or stack[-1]):
            seen = self.guarded(self._before_kernel, func, schema, args, kwargs)
        result = self._run_kernel(func, args, kwargs) if self._run_kernel else func(*args, **kwargs)
        if seen is not None:
            self.guarded(self._after_kernel, *seen, result)
        return result

    def read_arguments(self) -> None:
        if self.here.open and (op := self.here.open[-1]) is not None:
            self.records.read_arguments(op, self.current_module)

    def _before_kernel(self, func: Any, schema: Any, args: Args, kwargs: Kwargs) -> Any:
        records, stack = self.records, self.here.open
        if schema is not None and schema.kind == "wait_tensor":
            return None, None, [args[0]]
        if (op := stack[-1] if stack else self._begin_bare(args, kwargs)) is None:
            return None
        records.read_arguments(op, self.current_module)
        if schema is None:
            kernel, reads, writes = Kernel(name_of(func), [], []), [*tensors_in((args, kwargs))], []
        elif schema.group is not None:
            what = collectives.of_kernel(func, schema.group, args, kwargs)
            kernel, reads, writes = (
                Kernel(what.kind, [], [], is_collective=True),
                what.sent,
                what.filled,
            )
            kernel.settings = {Attribute.SENDER: what.sender} if what.sender else None
        else:
            kernel = Kernel(schema.kind, [], [], op.fills or kernels.spells_infinity(args))
            kernel.settings = kernels.settings_of(schema, args) if schema.settings else None
            if records.writer is not None:
                kernel.constants, kernel.draws = kernels.constants_of(func, args, kwargs)
            reads = kernels.read_by(schema, args, kwargs)
            writes = kernels.tensors_at(schema.writes, args, kwargs)
        if op.is_opaque and op.role is Role.FORWARD:
            kernel.stack = self._stack(op.frame)
        for tensor in reads:
            if (plain := dense(tensor)) is not None:
                records.memory.filled(plain)
                kernel.reads.append(records.read(plain, op))
        return op, (kernel, reads), writes

    def _begin_bare(self, args: Args, kwargs: Kwargs) -> Op | None:
        """A kernel outside any op is one of its own, such as the sum of two gradients."""
        frame = sys._getframe(4)
        if not self.in_backward:
            skipped = is_sharding_code(frame)
            return None if skipped else self.records.begin(Role.FORWARD, (args, kwargs), frame)
        node = _internals.current_autograd_node()
        skipped = node is None or hasattr(node, "variable") or is_sharding_code(frame)
        return None if skipped else self.records.begin(Role.BACKWARD, (args, kwargs))

    def _after_kernel(self, op: Op | None, seen: Any, writes: list[Tensor], result: Any) -> None:
        memory = self.records.memory
        if op is None:
            if (plain := dense(writes[0])) is not None:
                memory.filled(plain)
            return
        kernel, reads = seen
        made = list({id(each): each for each in (*writes, *tensors_in(result))}.values())
        empty = "empty" in kernel.kind
        for tensor in made:
            if (plain := dense(tensor)) is None:
                continue
            if kernel.is_collective and not self.records.replayed:
                memory.begin_filling(plain)
            value = memory.describe(plain, op.number, Summary() if empty else None)
            value.is_empty = empty
            memory.write(plain, value)
            kernel.made.append(value)
            if self.records.values.keeps_all and not empty:
                self.records.values.offer(value, plain)
        if empty or not kernel.made:
            return
        op.kernels.append(kernel)
        op.filled += made * kernel.is_collective
        if op.role is Role.FORWARD and self.in_backward:
            op.filled = made  # A checkpoint stops its recomputation by raising, with no result.
        if self.records.replayed and any(value.summary.is_bad for value in kernel.made):
            self._keep_evidence(kernel, reads, writes)
        if not self.here.open:
            self._end_bare(op, kernel.kind, made)

    def _keep_evidence(self, kernel: Kernel, reads: list[Tensor], writes: list[Tensor]) -> None:
        """Keep the inputs from which a kernel made a NaN or an Inf."""
        if not kernel.fills and not any(value.summary.has_nan for value in kernel.reads):
            for value, tensor in zip(kernel.reads, reads, strict=False):
                same = value.shape == tuple(tensor.shape) and value.variable is None
                if same and not any(tensor is each for each in writes):
                    self.records.values.pin(value, tensor.detach())

    def _end_bare(self, op: Op, kind: str, made: list[Tensor]) -> None:
        if op.role is Role.FORWARD:
            return self._end(op, kind, made, 2**63)
        node = self.node_for(op, f"backward/{kind}", kind)
        node.stack = self.here.backward_stack
        self.finish(op, node, made)
        self.records.untold[-1] = node, ()  # By the time that it is told, they have been used.

    def report_gradients(self, nodes: Sequence[Node]) -> None:
        """Report the gradients that an update is about to apply."""
        self.records.untold += [(node, ()) for node in nodes]
        self.tell()
