"""A stand-in accelerator, backed by host memory, that counts what would make the host wait."""

import contextlib
import ctypes
import functools
import traceback
import types

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "simulated"
state = types.SimpleNamespace(
    reads=0,
    illegal=0,
    last_read_stack=None,
    events_done=True,
    capturing=False,
    poisoned=False,
    failed=False,
)

aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount"}
_READS |= {"_unique", "_unique2", "unique_dim", "unique_consecutive"}
_INDEXING = {"index", "_index_put_impl_"}
_generator = torch.Generator()
_installed = []  # What PyTorch uses but does not keep alive.


@contextlib.contextmanager
def capturing():
    """Stands for CUDA-graph capture, except that ops still execute."""
    before, state.capturing = state.capturing, True
    try:
        yield
    finally:
        state.capturing = before


def poison():
    """Stands for a device-side assert, which the host learns of at its next read."""
    state.poisoned = True


def _check_health():
    if state.failed:
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")


def _check_not_capturing():
    if state.capturing:
        state.illegal += 1
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def _read():
    state.reads += 1
    state.last_read_stack = "".join(traceback.format_stack())
    _check_not_capturing()
    state.failed = state.poisoned
    _check_health()


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        pass

    def record(self, stream=None):
        _check_health()

    def query(self):
        _check_not_capturing()
        _check_health()
        return state.events_done

    def synchronize(self):
        _read()


def _get_rng_state(device=NAME):
    _check_not_capturing()
    return _generator.get_state()


def _set_rng_state(new_state, device=NAME):
    _check_not_capturing()
    _generator.set_state(new_state)


def _storage(host, device):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes())
    storage.host = host  # Owns the memory: PyTorch keeps attributes while any tensor needs them.
    return storage


def _new_storage(cls, *args, **kwargs):
    # The device has no allocator, so deepcopy and torch.load would crash the process.
    if torch.device(kwargs.get("device") or "cpu").type != NAME:
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    return _storage(cls(*args), torch.device(NAME, 0))


def _point(tensor, storage, like):
    # The CPU's kernel changes only metadata, so it serves tensors of either side.
    layout = like.storage_offset(), like.shape, like.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *layout)
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


def _to_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or value.is_cpu:
        return value
    alias = torch.empty(0, dtype=value.dtype, device="cpu")
    return _point(alias, value.untyped_storage().host, value)


def _to_device(value):
    if not isinstance(value, torch.Tensor):
        return value
    tensor = torch._C._acc.create_empty_tensor((0,), value.dtype)
    return _point(tensor, _storage(value.untyped_storage(), tensor.device), value)


def _follow(tensor, alias):
    """Gives a tensor the shape and the memory that a kernel left its alias with."""
    storage, host = tensor.untyped_storage(), alias.untyped_storage()
    if (storage.data_ptr(), storage.nbytes()) != (host.data_ptr(), host.nbytes()):
        # A swap needs equal sizes, or one side empty.
        for memory in torch.UntypedStorage(0), host:
            storage._swap_data_ptr_(_storage(memory, tensor.device))
        storage.host = host
    _point(tensor, storage, alias)


@contextlib.contextmanager
def _drawing_from_device(op):
    if torch.Tag.nondeterministic_seeded not in op.tags:
        yield
        return
    # Some random kernels, such as dropout's, take no generator.
    before = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(before)


def _compute(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if name in _INDEXING:
        if any(x is not None and (x.is_cpu or x.dtype == torch.bool) for x in args[1]):
            _read()
    elif name in _READS or (name == "repeat_interleave" and "output_size" not in kwargs):
        _read()
    elif name != "copy_" and any(x.is_cpu and x.dim() for x in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    aliases = {id(x): _to_host(x) for x in tensors}
    args, kwargs = tree_map(lambda x: aliases.get(id(x), _to_host(x)), (args, kwargs))
    if not torch._C._should_allow_numbers_as_tensors(name):
        args = list(args)
        # The 2 of `x % 2` arrives as a number, where the kernel wants a tensor.
        for i, (value, formal) in enumerate(zip(args, op._schema.arguments, strict=False)):
            if isinstance(value, int | float) and str(formal.type) == "Tensor":
                args[i] = torch.tensor(value, dtype=torch.result_type(tensors[0], value))
    with _drawing_from_device(op):
        result = op(*args, **kwargs)
    if op._schema.is_mutable:
        for tensor in tensors:
            if not tensor.is_cpu:
                _follow(tensor, aliases[id(tensor)])
    originals = {id(aliases[id(x)]): x for x in tensors}
    return tree_map(lambda x: originals[id(x)] if id(x) in originals else _to_device(x), result)


def _view(op, *args, **kwargs):
    return op.redispatch(_CPU, *args, **kwargs)


def _copy(op, target, source, non_blocking=False):
    if target.is_cpu != source.is_cpu and not non_blocking and target.numel():
        _read()
    return _compute(op, target, source)


def _to_copy(op, source, non_blocking=False, **options):
    # PyTorch's own kernel would ask for pinned memory, which a Python backend cannot provide.
    return torch.empty_like(source, **options).copy_(source, non_blocking)


def _launch(kernel, op, *args, **kwargs):
    _check_health()
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return kernel(op, *args, **kwargs)


def _let_backward_hooks_raise():
    # While a hook's exception unwinds, the device guard's exchangeStream calls into Python, which
    # aborts the process. The CPU guard's does nothing, so it takes that slot in the vtable.
    symbol = "_ZN3c104impl26device_guard_impl_registryE"
    guards = (ctypes.POINTER(ctypes.c_size_t) * 21).in_dll(ctypes.CDLL(torch._C.__file__), symbol)
    cpu, ours = guards[0], guards[int(torch._C._autograd.DeviceType.PrivateUse1)]
    table, header, exchange_stream = ctypes.c_size_t * 64, 16, 2 + 9
    patched = table.from_buffer_copy(table.from_address(ours[0] - header))
    patched[exchange_stream] = table.from_address(cpu[0] - header)[exchange_stream]
    ours[0] = ctypes.addressof(patched) + header
    return patched


def install():
    """Registers the device, for the rest of the process. Call it before any backward pass."""
    if _installed:
        return
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        Event=Event,
        is_available=lambda: True,
        is_initialized=lambda: True,
        # PyTorch's device guard for Python backends knows only one.
        device_count=lambda: 1,
        current_device=lambda: 0,
        synchronize=lambda device=None: _read(),
        manual_seed=_generator.manual_seed,
        manual_seed_all=_generator.manual_seed,
        get_rng_state=_get_rng_state,
        set_rng_state=_set_rng_state,
        is_current_stream_capturing=lambda: state.capturing,
        device=contextlib.nullcontext,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        _is_in_bad_fork=lambda: False,
    )
    _setup_privateuseone_for_python_backend(NAME, module)
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch._C._accelerator_synchronizeDevice = module.synchronize
    overrides = torch.library.Library("aten", "IMPL")
    _installed.extend([overrides, _let_backward_hooks_raise()])
    # One fallback for all would fail an assert in PyTorch while a dispatch mode is suspended.
    on_cpu = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    kernels = {name[6:]: _compute for name in on_cpu if name.startswith("aten::")}
    views = "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to"
    views += " set_.source_Storage set_.source_Storage_storage_offset set_.source_Tensor"
    kernels |= dict.fromkeys(views.split(), _view) | {"copy_": _copy, "_to_copy": _to_copy}
    # These have generic kernels, which fail or read twice.
    kernels |= dict.fromkeys(["convolution", "convolution_backward", "index.Tensor"], _compute)
    for name, kernel in kernels.items():
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        overrides.impl(op, functools.partial(_launch, kernel, op), "PrivateUse1")
    # Lets `tensor.data = other` cross devices, so that Module.to() keeps its parameters.
    for key in "PrivateUse1", "AutogradPrivateUse1":
        overrides.impl("_has_compatible_shallow_copy_type", lambda a, b: a.layout == b.layout, key)
