"""The private names of PyTorch that the adapter uses, each behind a name of our own.

`has` probes for those of one feature. A name that is missing fails no import and no call of the
job's: what needs it is left out, or raises an UnsupportedError that ends only the debugging.
"""

import functools
import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter
from types import CodeType
from typing import Any, TypeVar

import torch
import wrapt
from torch import Tensor, nn

from stepgate.adapters.torch.features import Feature

_Function = TypeVar("_Function", bound=Callable[..., Any])
_C = torch._C
_C10D, _GROUPS = "_C._distributed_c10d.", "distributed.distributed_c10d."
_ATTENTION = ("cudnn", "flash", "mem_efficient", "math")


def _under(prefix: str, names: str) -> list[str]:
    return [prefix + name for name in names.split()]


_NEEDS = {
    Feature.STEPS: [
        *_under("_C._", "len_torch_function_stack push_on_torch_function_stack"),
        *_under("_C._", "pop_torch_function_stack current_graph_task_id DisableAutocast"),
        *_under("_C._", "len_torch_dispatch_stack push_on_torch_dispatch_stack"),
        *_under("_C._", "pop_torch_dispatch_stack DisableTorchDispatch is_any_autocast_enabled"),
        *_under("_C._", "are_functorch_transforms_active functorch.is_functorch_wrapped_tensor"),
        *_under("_C.", "DisableTorchFunction _autograd._get_sequence_nr _nn.flatten_dense_tensors"),
        *_under("", "_foreach_norm _is_functional_tensor autograd._engine_run_backward"),
    ],
    Feature.OPS: [
        *_under("_C._", "EnableTorchFunction current_autograd_node get_dispatch_mode"),
        *_under("_C._", "TorchDispatchModeKey.FAKE autograd._unsafe_set_version_counter"),
        *(f"_C._get_{name}_sdp_enabled" for name in _ATTENTION),
        *(f"_C._set_sdp_use_{name}" for name in _ATTENTION),
        *_under("autograd.", "_is_checkpoint_valid Variable._execution_engine"),
        *_under("", "utils._python_dispatch.TorchDispatchMode _ops.OpOverload"),
    ],
    Feature.COMPILED: _under("", "OptimizeContext _callback_from_stance _stance DynamoStance"),
    Feature.LOADERS: ["utils.data.dataloader._BaseDataLoaderIter"],
    Feature.ROWS: [
        "utils.data.dataloader._BaseDataLoaderIter._next_index",
        "utils.data.dataloader._MultiProcessingDataLoaderIter._get_data",
        "_utils.ExceptionWrapper.reraise",
        "utils.data._utils.fetch._MapDatasetFetcher.fetch",
    ],
    Feature.CLIPPING: _under("nn.utils.clip_grad.", "_clip_grads_with_norm_ _get_total_norm"),
    Feature.LOADER_STACKS: ["utils.data._utils.worker._worker_loop"],
    Feature.GROUPS: [
        *_under(_GROUPS, "rendezvous _new_process_group_helper _get_default_store"),
        *_under(_GROUPS, "_world.pg_map _world.pg_group_ranks"),
        *_under(_C10D, "_resolve_process_group ProcessGroup._get_backend"),
        *_under("nn.parallel.DistributedDataParallel.", "_pre_forward _post_forward"),
    ],
    Feature.GLOO_COUNTS: [f"{_C10D}_dump_fr_trace_json"],
    Feature.GLOO_TIMEOUTS: [f"{_C10D}ProcessGroupGloo.set_timeout"],
    Feature.JOINT_REPLAYS: [
        *_under(_C10D, "_register_process_group _unregister_process_group ProcessGroupGloo"),
        *_under(_C10D, "_create_work_from_future ProcessGroup._set_default_backend"),
        *_under(_C10D, "ProcessGroup._register_backend ProcessGroup._set_group_name"),
    ],
}
"""The names under `torch`. Those of an object's own attributes are probed by `_needing`."""


def _find(name: str, otherwise: Any = None) -> Any:
    try:
        return attrgetter(name)(torch)
    except AttributeError:
        return otherwise


@functools.cache
def missing(feature: Feature) -> str:
    """Return the first of a feature's names that this PyTorch lacks; "" if it has them all."""
    if feature is not Feature.COMPILED:
        return next((f"torch.{name}" for name in _NEEDS[feature] if _find(name) is None), "")
    if not (_STRATEGY or (_SKIP_FRAME and _SKIP_CALLEES)):
        return "torch._C._dynamo.eval_frame.set_code_exec_strategy"
    # This is asked while the compiler is being imported, when it is no attribute of torch yet.
    names = (name for name in _NEEDS[feature] if not hasattr(sys.modules[COMPILER_FRAMES], name))
    return next((f"{COMPILER_FRAMES}.{name}" for name in names), "")


def has(feature: Feature) -> bool:
    """Ask where the job is about to use the feature, since the first no is told to its user."""
    if name := missing(feature):
        feature.report_lost(name)
    return not name


def require(feature: Feature) -> None:
    if name := missing(feature):
        raise feature.lost(name)


def _needing(feature: Feature) -> Callable[[_Function], _Function]:
    """For a function that reads the private attributes of an object."""

    def declare(function: Any) -> Any:
        @functools.wraps(function)
        def call(*args: Any) -> Any:
            try:
                return function(*args)
            except AttributeError as error:
                raise feature.lost(f"{type(error.obj).__name__}.{error.name}") from None

        return call

    return declare


def _attribute(owner: Any, name: str, feature: Feature) -> Any:
    """The same for one that the adapter can do without. It then gets None."""
    if not hasattr(owner, name):
        feature.report_lost(f"{type(owner).__name__}.{name}")
    return getattr(owner, name, None)


class _Missing:
    """Stands for a class that this PyTorch lacks. Nothing is one."""


DispatchMode: Any = _find("utils._python_dispatch.TorchDispatchMode", _Missing)
LoaderIterator = _find("utils.data.dataloader._BaseDataLoaderIter", _Missing)
WorkersIterator = _find("utils.data.dataloader._MultiProcessingDataLoaderIter", _Missing)
MapFetcher = _find("utils.data._utils.fetch._MapDatasetFetcher", _Missing)
WorkerError = _find("_utils.ExceptionWrapper", _Missing)
DRAW, RECEIVE = "_next_index", "_get_data"
"""In those iterators: where a sampler is asked, and where a worker's batch arrives."""
FETCHERS = "torch.utils.data._utils.fetch", "torch.utils.data.dataset"
"""The modules that ask a dataset for one row, in a loop over `idx`."""
CLIP_BY_NORM, TOTAL_NORM = "_clip_grads_with_norm_", "_get_total_norm"
DDP_SINK = "_DDPSink"
"""The autograd function that DDP puts on a model's outputs."""
Kernel = _find("_ops.OpOverload", _Missing)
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
_ATTENTION_TESTS = [_find(f"_C._get_{name}_sdp_enabled", bool) for name in _ATTENTION]
_STRATEGY, _SKIP_FRAME, _SKIP_CALLEES = (
    _find(f"_C._dynamo.eval_frame.{name}")
    for name in ("set_code_exec_strategy", "skip_code", "skip_code_recursive_flag")
)
_hidden_with_callees: set[CodeType] = set()
WRAPPED_MODULES = {
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
FLAT_PARAMETER = "_flat_param"

function_modes_on = _find("_C._len_torch_function_stack")
push_function_mode = _find("_C._push_on_torch_function_stack")
pop_function_mode = _find("_C._pop_torch_function_stack")
dispatch_modes_on = _find("_C._len_torch_dispatch_stack")
push_dispatch_mode = _find("_C._push_on_torch_dispatch_stack")
functions_enabled = _find("_C._EnableTorchFunction")
functions_disabled = _find("_C.DisableTorchFunction")
autocast_is_on = _find("_C._is_any_autocast_enabled")
transforms_are_on = _find("_C._are_functorch_transforms_active")
jit_is_tracing = _find("_C._is_tracing", bool)
next_sequence_number = _find("_C._autograd._get_sequence_nr")
current_autograd_node = _find("_C._current_autograd_node")
foreach_norm = _find("_foreach_norm")
joined = _find("_C._nn.flatten_dense_tensors")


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
    _guards: tuple[Any, ...]

    def __enter__(self) -> None:
        self._guards = functions_disabled(), _C._DisableTorchDispatch(), _C._DisableAutocast()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: Any) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)


class unseen_by_modes(unobserved):
    """The same, but a call computes as the script's own would, under its autocast."""

    __slots__ = ()

    def __enter__(self) -> None:
        self._guards = functions_disabled(), _C._DisableTorchDispatch()
        for guard in self._guards:
            guard.__enter__()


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
    try:
        return tensor._version  # type: ignore[no-any-return]
    except RuntimeError:
        return 0


def gradient_hooks(tensor: Tensor) -> list[Any]:
    return list((getattr(tensor, "_backward_hooks", None) or {}).values())


def is_partitioned(weight: Tensor) -> bool:
    """Whether it is a weight of DeepSpeed's ZeRO-3."""
    return "ds_id" in vars(weight)


def default_device() -> Any:
    """Return what `set_default_device` or `with torch.device(...)` has chosen, if anything."""
    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode.device for mode in reversed(modes) if hasattr(mode, "old_device")), None)


def versions_of(weights: list[Tensor]) -> list[int]:
    return [weight._version for weight in weights]


def set_version(tensor: Tensor, version: int) -> None:
    if not tensor.is_inference():
        try:
            _C._autograd._unsafe_set_version_counter((tensor,), (version,))
        except TypeError:  # Before PyTorch 2.7 it takes one tensor.
            _C._autograd._unsafe_set_version_counter(tensor, version)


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
    return int(_attribute(iterator, "_num_yielded", Feature.LOADERS) or 0)


def dataset_of(iterator: Any) -> Any:
    return _attribute(iterator, "_dataset", Feature.ROWS)


def collate_of(iterator: Any) -> Any:
    return _attribute(iterator, "_collate_fn", Feature.ROWS)


def sampler_of(iterator: Any) -> Any:
    return _attribute(iterator, "_index_sampler", Feature.ROWS)


def workers_of(iterator: Any) -> int:
    return int(_attribute(iterator, "_num_workers", Feature.ROWS) or 0)


def batch_being_drawn(iterator: Any) -> int:
    """Return a loader's number for it. One with no workers makes one batch at a time."""
    return int(getattr(iterator, "_send_idx", 0))


def batch_just_given(iterator: Any) -> int | None:
    """The same; None for a loader that gives each batch as it arrives."""
    fields = vars(iterator)
    return fields.get("_rcvd_idx", 1) - 1 if fields.get("_in_order", True) else None


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def shape_made_by(node: Any, place: int) -> tuple[int, ...]:
    """Return that of the forward result whose gradient an autograd node takes; () if unknown."""
    try:
        return tuple(node._input_metadata[place].shape)
    except (AttributeError, RuntimeError, IndexError):
        return ()


class _SavingHooks:
    """Before PyTorch 2.10 a saved tensor does not tell whether it has hooks."""

    depth = 0
    last_closed = 0


def follow_saving_hooks(wrap: Any) -> None:
    def counting(change: int) -> Any:
        def make(original: Any) -> Any:
            def call(*args: Any) -> Any:
                if not torch.compiler.is_dynamo_compiling():
                    _SavingHooks.depth += change
                    _SavingHooks.last_closed = next_sequence_number()
                return original(*args)

            return call

        return make

    if not hasattr(_find("_C._autograd.SavedTensor"), "unpack_hook"):
        wrap(torch.autograd.graph.saved_tensors_hooks, "__enter__", counting(1))
        wrap(torch.autograd.graph.saved_tensors_hooks, "__exit__", counting(-1))


def saved_by(node: Any, name: str) -> Any:
    """Raise LookupError if reading it would run a hook, such as a checkpoint's."""
    if (raw := getattr(node, f"_raw_saved_{name}", None)) is not None:
        if hasattr(raw, "unpack_hook"):
            hooked = raw.unpack_hook is not None
        else:
            hooked = _SavingHooks.depth > 0 or sequence_number(node) < _SavingHooks.last_closed
        if hooked:
            raise LookupError(name)
    return getattr(node, f"_saved_{name}")


def scaler_stages(scaler: Any) -> dict[int, str]:
    """By an optimizer's id: "READY", "UNSCALED" or "STEPPED"."""
    states = _attribute(scaler, "_per_optimizer_states", Feature.LOSS_SCALE) or {}
    return {key: state["stage"].name for key, state in states.items()}


def state_of_scaler(scaler: Any) -> list[Any]:
    return [_attribute(scaler, name, Feature.LOSS_SCALE) for name in ("_scale", "_growth_tracker")]


def scale_of(scaler: Any) -> Tensor | None:
    return _attribute(scaler, "_scale", Feature.LOSS_SCALE)


def hidden_from_compiler(function: Any, *, and_callees: bool = True) -> Any:
    """Keep torch.compile from compiling one of our functions after a graph break."""
    code, frames = function.__code__, _find("_C._dynamo.eval_frame")
    if _STRATEGY:
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        _STRATEGY(code, frames._FrameExecStrategy(skip, skip if and_callees else default))
    elif and_callees:
        _hidden_with_callees.add(code)
    elif _SKIP_FRAME:
        _SKIP_FRAME(code)
    return function


def keep_hiding_callees() -> None:
    """Before PyTorch 2.7 a frame's callees are skipped only at the word of the compiler itself."""

    def decide(original: Any, callback: Any, args: Any, kwargs: Any) -> Any:
        return (
            _SKIP_CALLEES if args[0].f_code in _hidden_with_callees else original(*args, **kwargs)
        )

    def patch(module: Any) -> None:
        wrapt.wrap_function_wrapper(module, "CatchErrorsWrapper.__call__", decide)

    if _SKIP_CALLEES and not _STRATEGY:
        wrapt.register_post_import_hook(patch, "torch._dynamo.convert_frame")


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
        if frames is not None and not missing(Feature.COMPILED):
            stack.callback(setattr, frames, "_stance", frames._stance)
            frames._stance = frames.DynamoStance("force_eager")
        yield


def attention_kernels() -> list[bool]:
    return [is_allowed() for is_allowed in _ATTENTION_TESTS]


def set_attention_kernels(allowed: list[bool]) -> None:
    for name, value in zip(_ATTENTION, allowed, strict=True):
        getattr(_C, f"_set_sdp_use_{name}")(value)


@_needing(Feature.SHARDS)
def sharding_rules() -> Any:
    if (module := sys.modules.get(_DTENSOR)) is None:
        return None
    dispatcher = module.DTensor._op_dispatcher
    return dispatcher._custom_op_handlers.copy(), dispatcher._allow_implicit_replication


@_needing(Feature.SHARDS)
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


@_needing(Feature.GROUPS)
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


def has_fixed_timeout(holder: Any) -> bool:
    """An older gloo takes a new timeout, and goes on using the one that it was made with."""
    return isinstance(holder, torch.distributed.ProcessGroupGloo) and not has(Feature.GLOO_TIMEOUTS)


def set_timeout(holder: Any, timeout: Any) -> None:
    """In an older PyTorch, NCCL's method is a private one."""
    (getattr(holder, "set_timeout", None) or holder._set_default_timeout)(timeout)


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
    if not has(Feature.GLOO_COUNTS):
        return {}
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
        if hasattr(backend, "abort"):  # Otherwise it hangs up as its last reference goes.
            backend.abort()


def finished_result(kernel: Any, output: Any) -> Any:
    """Return what one of c10d's kernels would, once it had filled its output."""
    done: Any = torch.futures.Future()
    done.set_result(list(output) if isinstance(output, list) else [output])
    work = _C._distributed_c10d._create_work_from_future(done).boxed()
    return (output, work) if len(kernel._schema.returns) > 1 else work


def awaited_in(tensor: Tensor) -> Tensor | None:
    """Return what a functional collective fills, given the wrapper that waits for it."""
    is_waiting = type(tensor).__name__ == "AsyncCollectiveTensor"
    return getattr(tensor, "elem", None) if is_waiting else None


def wait_for(tensor: Tensor) -> None:
    """Wait for the functional collective that fills a tensor."""
    torch.ops._c10d_functional.wait_tensor.default(tensor)


@_needing(Feature.GROUPS)
def ddp_weights(wrapper: Any) -> list[Tensor]:
    return list(wrapper._module_parameters)


@_needing(Feature.GROUPS)
def ddp_hooks(wrapper: Any) -> list[Any]:
    return [hook for hook, _ in wrapper._comm_hooks]


@_needing(Feature.GROUPS)
def ddp_joins(wrapper: Any) -> bool:
    return bool(wrapper._join_config.enable)


def is_sharded(tensor: Tensor) -> bool:
    """Whether a weight of a subclass is a DTensor, or FSDP1's flat one."""
    return hasattr(tensor, "_local_tensor") or hasattr(tensor, "_is_flat_param")


def shard_in(tensor: Tensor) -> Any:
    """Return what a DTensor holds on this rank; None for any other tensor."""
    return getattr(tensor, "_local_tensor", None)


def is_of_fsdp1(weight: Tensor) -> bool:
    return is_flattened(weight) or "_is_flat_param" in vars(weight)


def is_flattened(tensor: Tensor) -> bool:
    """Whether FSDP1 has made a parameter a view of its flat one."""
    return "_fsdp_flattened" in vars(tensor)


def layout_key(tensor: Tensor) -> Any:
    """Return what DTensors with one layout share; None for any other tensor."""
    in_slot = getattr(tensor, "_spec", None) if hasattr(type(tensor), "_spec") else None
    return getattr(tensor, "__dict__", {}).get("_spec") or in_slot


@_needing(Feature.SHARDS)
def local_shape(tensor: Tensor) -> list[int]:
    return list(tensor._local_tensor.shape)


@_needing(Feature.SHARDS)
def split_as(placement: Any, tensor: Tensor, count: int) -> Any:
    return placement._split_tensor(tensor, count, with_padding=False)[0]


@_needing(Feature.SHARDS)
def fsdp2_weights(module: nn.Module) -> list[tuple[Tensor, nn.Module, str, Any]]:
    """Return those that a module manages: each with its owner, its name there, and its state."""
    if not any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__):
        return []
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    found = [each for group in groups if group is not None for each in group.fsdp_params]
    return [(e.sharded_param, e._module_info.module, e._module_info.param_name, e) for e in found]


def fsdp2_was_parallel(state: Any) -> bool:
    """Whether a weight was a DTensor before FSDP took it, as under tensor parallel."""
    return bool(getattr(state, "is_dtensor", False))


SHARDING_UNITS = ("unshard", "post_backward", "_all_gather_flat_param")
"""The methods of FSDP in which one part of a model is gathered, or has its gradients reduced."""


def sharding_unit(owner: Any) -> str:
    """Name that part, given such a method's `self`; "" if it is something else."""
    fields = getattr(owner, "__dict__", {})
    if "_module_fqn" in fields:
        return str(fields["_module_fqn"] or "the root module")
    return f"FSDP unit {fields['_handle_index']}" if fields.get("_handle_index") is not None else ""


def backend_for(group: Any, tensor: Tensor | None) -> Any:
    """Return None if the group has none for that tensor's device."""
    with suppress(AttributeError, RuntimeError, IndexError):
        return unwrapped(
            group._get_backend(group._device_types[0] if tensor is None else tensor.device)
        )
    return None


@_needing(Feature.SHARDS)
def fsdp2_unreduced(state: Any) -> tuple[Tensor | None, ...]:
    gathered = getattr(state, "_unsharded_param", None)
    return state.unsharded_accumulated_grad, getattr(gathered, "grad", None)


def is_fsdp1(module: nn.Module) -> bool:
    return "_handle" in vars(module)


def fsdp1_handle(module: nn.Module) -> Any:
    handle = vars(module).get("_handle")
    return handle if hasattr(handle, "flat_param") else None


def fsdp1_replicas(module: nn.Module) -> Any:
    """Return the group across which a hybrid shard is repeated, if it is."""
    return vars(module).get("_inter_node_pg")


@_needing(Feature.SHARDS)
def fsdp1_weights(flat: Any) -> list[tuple[Tensor, nn.Module, str]]:
    """Return each that a flat parameter holds: as an optimizer has it, its owner, and its name."""
    held = flat._params or [flat] * len(flat._param_infos)
    return [(w, at.module, at.param_name) for w, at in zip(held, flat._param_infos, strict=True)]


@_needing(Feature.SHARDS)
def fsdp1_place(flat: Any, place: int) -> tuple[Any, int, int, int]:
    """Return a weight's shape, where its part begins in it and in the shard, and its length."""
    at = flat._shard_param_infos[place]
    numbers = at.intra_param_start_idx or 0, at.offset_in_shard or 0, at.numel_in_shard or 0
    return flat._shapes[place], *numbers


def fsdp1_shard(flat: Any) -> Any:
    return getattr(flat, "_local_shard", flat)


def fsdp1_saved_gradient(flat: Any, otherwise: Tensor | None = None) -> Any:
    return getattr(flat, "_saved_grad_shard", otherwise)


@_needing(Feature.SHARDS)
def fsdp1_is_reduced(flat: Any, gradient: Tensor) -> bool:
    return bool(gradient.shape == flat._sharded_size)


@_needing(Feature.SHARDS)
def fsdp1_resharder(module: nn.Module, handle: Any) -> Callable[[], None]:
    hook = torch.distributed.fsdp._runtime_utils._post_backward_reshard_only_hook
    return functools.partial(hook, module, handle)
