"""Options for sessions and runs. Those about devices and threads are accepted as hints."""

from dataclasses import dataclass, field
from typing import Any, ClassVar


@dataclass(slots=True)
class GPUOptions:
    """Hints for a GPU; the engine uses none."""

    allow_growth: bool = False
    per_process_gpu_memory_fraction: float = 0.0
    visible_device_list: str = ""
    allocator_type: str = ""


@dataclass(slots=True)
class ConfigProto:
    """A session's options. Only `operation_timeout_in_ms` changes what it does."""

    operation_timeout_in_ms: int = 0
    allow_soft_placement: bool = False
    log_device_placement: bool = False
    intra_op_parallelism_threads: int = 0
    inter_op_parallelism_threads: int = 0
    use_per_session_threads: bool = False
    device_count: dict[str, int] = field(default_factory=dict)
    device_filters: list[str] = field(default_factory=list)
    gpu_options: GPUOptions = field(default_factory=GPUOptions)


@dataclass(slots=True)
class RunOptions:
    """One run's options: how long its queues may wait."""

    NO_TRACE: ClassVar[int] = 0
    FULL_TRACE: ClassVar[int] = 3

    timeout_in_ms: int = 0
    trace_level: int = 0
    report_tensor_allocations_upon_oom: bool = False


@dataclass(slots=True)
class RunMetadata:
    """What TensorFlow fills with a trace. It stays empty; the console's `lp` profiles a run."""

    step_stats: Any = None
