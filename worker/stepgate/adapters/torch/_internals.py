"""The private names of PyTorch that the adapter uses, each behind a name of our own.

Those of FSDP, DTensor and DeepSpeed are in `distributed/shards.py` and `patches/deepspeed.py`.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data.dataloader import _BaseDataLoaderIter

_C = torch._C

DispatchMode: Any = TorchDispatchMode
LoaderIterator = _BaseDataLoaderIter
Kernel = torch._ops.OpOverload
ENGINE_CALL = "_engine_run_backward"
"""In `torch.autograd`: what both `backward` and `grad` end in."""
CHECKPOINT_TEST = "_is_checkpoint_valid"
"""In `torch.autograd`: how a reentrant checkpoint refuses to run under `grad`."""
COMPILER_FRAMES = "torch._dynamo.eval_frame"
COMPILING_CONTEXT, COMPILER_ENTRY = "OptimizeContext", "_callback_from_stance"
"""In that module: what makes a compiled function, and what each calls as it begins."""
BEFORE_DDP_FORWARD, AFTER_DDP_FORWARD = "_pre_forward", "_post_forward"
PIPELINE_SET_UP = "_PipelineSchedule", "_initialize_pp_stages"
RENDEZVOUS, NEW_GROUP, CHECKING_WRAPPER = (
    "rendezvous", "_new_process_group_helper", "_ProcessGroupWrapper",
)  # fmt: skip
"""In `distributed_c10d`: the two calls in which ranks wait to make a group, and DETAIL's class."""
LOADER_WORKER = "torch.utils.data._utils.worker", "_worker_loop"
STATE_MAKER = "torch.distributed.checkpoint.state_dict", "_init_optim_state"
"""It steps a new optimizer with no gradients, to have a state to load a checkpoint into."""
_DTENSOR = "torch.distributed.tensor._api"
_ATTENTION = ("cudnn", "flash", "mem_efficient", "math")
_ATTENTION_TESTS = [getattr(_C, f"_get_{name}_sdp_enabled") for name in _ATTENTION]

function_modes_on = _C._len_torch_function_stack
push_function_mode = _C._push_on_torch_function_stack
pop_function_mode = _C._pop_torch_function_stack
dispatch_modes_on = _C._len_torch_dispatch_stack
push_dispatch_mode = _C._push_on_torch_dispatch_stack
functions_enabled = _C._EnableTorchFunction
functions_disabled = _C.DisableTorchFunction
autocast_is_on = _C._is_any_autocast_enabled
transforms_are_on = _C._are_functorch_transforms_active
next_sequence_number = _C._autograd._get_sequence_nr
current_autograd_node = _C._current_autograd_node
foreach_norm = torch._foreach_norm
joined = _C._nn.flatten_dense_tensors


def pop_dispatch_mode() -> Any:
    return _C._pop_torch_dispatch_stack(None)


def is_faking() -> bool:
    """Whether kernels are being run on fake tensors, as DTensor does to learn a shape."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def backward_pass() -> int:
    """Return the number of the backward pass that this thread is in; -1 for none."""
    return int(_C._current_graph_task_id())


class unobserved:
    """For our own work on plain tensors: no mode sees it, and autograd and autocast stay out."""

    __slots__ = ("_guards",)

    def __enter__(self) -> None:
        self._guards = functions_disabled(), _C._DisableTorchDispatch(), _C._DisableAutocast()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: Any) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a tensor only stands for others, as a DTensor or a fake tensor does."""
    return is_wrapper_type(type(tensor))


def is_wrapper_type(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_transformed(tensor: Tensor) -> bool:
    return bool(
        _C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)
    )


def is_view(tensor: Tensor) -> bool:
    return bool(tensor._is_view())


def is_leaf(tensor: Tensor) -> bool:
    """Asking a view raises if its base has changed, as that of an FSDP1 weight has."""
    try:
        return bool(tensor.is_leaf)
    except RuntimeError:
        return False


def version_of(tensor: Tensor) -> int:
    """Return a count that each change in place moves. An inference tensor keeps none."""
    return 0 if tensor.is_inference() else int(tensor._version)


def versions_of(weights: list[Tensor]) -> list[int]:
    return [weight._version for weight in weights]


def set_version(tensor: Tensor, version: int) -> None:
    if not tensor.is_inference():
        _C._autograd._unsafe_set_version_counter((tensor,), (version,))


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def sparse_values(tensor: Tensor) -> Tensor:
    return tensor._values() if tensor.is_sparse else tensor.values()


def arguments_of(kernel: Any) -> list[Any]:
    return list(kernel._schema.arguments)


def differentiate(roots: Any, seeds: Any, leaves: Any) -> Any:
    """As `autograd.grad` does, but with no mode's handler in between, so the modes stay on.

    The graph is kept, since some of it may be that of a live step.
    """
    engine = torch.autograd.Variable._execution_engine
    return engine.run_backward(
        tuple(roots), tuple(seeds), True, False, tuple(leaves), True, accumulate_grad=False
    )


def after_this_backward(callback: Any) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def parameters_of(module: nn.Module) -> Any:
    """Return a module's own, as a plain dict: DeepSpeed's gathers a weight that is looked up."""
    return (
        dict(dict.items(module._parameters))
        if isinstance(module._parameters, dict)
        else dict(module._parameters.items())
    )


def buffers_of(module: nn.Module) -> Any:
    return module._buffers


def children_of(module: nn.Module) -> Any:
    return module._modules


def is_built(module: nn.Module) -> bool:
    return "_parameters" in vars(module)


def batches_given(iterator: Any) -> int:
    return int(iterator._num_yielded)


def scale_of(scaler: Any) -> Tensor | None:
    return scaler._scale


def hidden_from_compiler(function: Any, *, and_callees: bool = True) -> Any:
    """Keep torch.compile from compiling one of our functions after a graph break."""
    frames = _C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if and_callees else default)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def never_inlined(hook: Any) -> Any:
    """Have a compiled optimizer call a hook, and not trace it."""
    hook._torchdynamo_disable = True
    return hook


def stand_for_compiled(wrapper: Any, compiled: Any) -> None:
    """Let the compiler see through our wrapper of a compiled function, as through its own."""
    if hasattr(compiled, "_torchdynamo_wrapper_id"):
        wrapper._torchdynamo_wrapper_id = id(wrapper)


@contextmanager
def uncompiled() -> Iterator[None]:
    """Have compiled code run as it is written. `set_stance` refuses inside a compiled function."""
    with ExitStack() as stack:
        frames: Any = sys.modules.get(COMPILER_FRAMES)
        if frames is not None:
            stack.callback(setattr, frames, "_stance", frames._stance)
            frames._stance = frames.DynamoStance("force_eager")
        yield


def attention_kernels() -> list[bool]:
    return [is_allowed() for is_allowed in _ATTENTION_TESTS]


def set_attention_kernels(allowed: list[bool]) -> None:
    for name, value in zip(_ATTENTION, allowed, strict=True):
        getattr(_C, f"_set_sdp_use_{name}")(value)


def sharding_rules() -> Any:
    if (module := sys.modules.get(_DTENSOR)) is None:
        return None
    dispatcher = module.DTensor._op_dispatcher
    return dispatcher._custom_op_handlers.copy(), dispatcher._allow_implicit_replication


def set_sharding_rules(rules: Any) -> None:
    dispatcher = sys.modules[_DTENSOR].DTensor._op_dispatcher
    dispatcher._custom_op_handlers.clear()
    dispatcher._custom_op_handlers.update(rules[0])
    dispatcher._allow_implicit_replication = rules[1]


def group_ranks(group: Any) -> list[int]:
    """Return the ranks of a process group, in the group's own order."""
    return list(members_of(group))


def members_of(group: Any) -> Any:
    """The same, with no copy made."""
    return torch.distributed.distributed_c10d._world.pg_group_ranks.get(group, ())


def all_groups() -> Any:
    return torch.distributed.distributed_c10d._world.pg_map


def group_named(name: Any) -> Any:
    """Return the group that a collective's kernel was given: by name, boxed, or as it is."""
    if isinstance(name, str):
        return _C._distributed_c10d._resolve_process_group(name)
    boxed = isinstance(name, torch.ScriptObject)
    return torch.distributed.ProcessGroup.unbox(name) if boxed else name


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def backends_of(group: Any) -> list[Any]:
    return [group._get_backend(device) for device in group._device_types]


def unwrapped(backend: Any) -> Any:
    """TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around each backend."""
    return getattr(backend, "wrapped_pg", backend)


def timeout_of(holder: Any) -> Any:
    """Return a backend's or a store's; None if it has none, as MPI's."""
    with suppress(AttributeError, RuntimeError):
        is_store = isinstance(holder, torch.distributed.Store)
        return holder.timeout if is_store else holder.options._timeout
    return None


def sequence_of(backend: Any) -> int:
    with suppress(AttributeError, RuntimeError):
        return int(backend._get_sequence_number_for_group())
    return 0


def _flight_record(function: str, *, entries: bool) -> Any:
    """With no Flight Recorder, a wait is seen only where a rank stands inside a collective."""
    dump = getattr(_C._distributed_c10d, function, None)
    return json.loads(dump(includeCollectives=entries)) if dump else {}


def _counts_in(record: Any) -> dict[str, tuple[int, int]]:
    return {
        number: (int(each["last_enqueued_collective"]), int(each["last_completed_collective"]))
        for number, each in record.get("pg_status", {}).items()
    }


def host_counts() -> dict[str, tuple[int, int]]:
    """Return the last collective issued and the last completed, of each of gloo's backends."""
    return _counts_in(_flight_record("_dump_fr_trace_json", entries=False))


def device_counts(backend: Any) -> tuple[int, int] | None:
    """The same for one of NCCL's. Its entries are left alone: listing them queries the device."""
    if not hasattr(backend, "uid"):
        return None
    return _counts_in(_flight_record("_dump_nccl_trace_json", entries=False)).get(str(backend.uid))


def unfinished_on_host() -> dict[str, list[tuple[int, int, str]]]:
    """By group, for each: how many collectives came before it, its `sequence_of`, and its name."""
    found = defaultdict(list)
    for each in _flight_record("_dump_fr_trace_json", entries=True).get("entries", ()):
        if not each["retired"]:
            before, name = max(each["collective_seq_id"] - 1, 0), each["profiling_name"]
            found[each["process_group"][0]].append((before, each["op_id"], name))
    return found


def owing_worker(iterator: Any) -> tuple[int, int] | None:
    """Return the number and the process id of the worker whose batch a loader needs next."""
    with suppress(AttributeError, LookupError):
        number = iterator._task_info[iterator._rcvd_idx][0]
        return number, iterator._workers[number].pid
    return None


@contextmanager
def private_gloo_group(store: Any, name: str, rank: int, size: int, timeout: Any) -> Iterator[Any]:
    """Connect a group that `torch.distributed` does not list, so the job's own stay as they are."""
    c10d = _C._distributed_c10d
    kind = c10d.ProcessGroup.BackendType.GLOO
    backend = c10d.ProcessGroupGloo(store, rank, size, timeout)
    group = c10d.ProcessGroup(store, rank, size)
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kind, backend)
    group._set_group_name(name)
    c10d._register_process_group(name, group)
    try:
        yield group
    finally:
        c10d._unregister_process_group(name)
        backend.abort()


def finished_result(kernel: Any, output: Any) -> Any:
    """Return what one of c10d's kernels would, once it had filled its output."""
    done: Any = torch.futures.Future()
    done.set_result(list(output) if isinstance(output, list) else [output])
    work = _C._distributed_c10d._create_work_from_future(done).boxed()
    return (output, work) if len(kernel._schema.returns) > 1 else work


def wait_for(tensor: Tensor) -> None:
    """Wait for the functional collective that fills a tensor."""
    torch.ops._c10d_functional.wait_tensor.default(tensor)


def ddp_weights(wrapper: Any) -> list[Tensor]:
    return list(wrapper._module_parameters)


def ddp_hooks(wrapper: Any) -> list[Any]:
    return [hook for hook, _ in wrapper._comm_hooks]


def ddp_joins(wrapper: Any) -> bool:
    return bool(wrapper._join_config.enable)
