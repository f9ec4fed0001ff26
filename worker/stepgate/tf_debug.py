"""tfdbg's names: `from stepgate import tf_debug`."""

import typing as _typing

from stepgate.adapters.graph.dumping import DumpingDebugHook, DumpingDebugWrapperSession
from stepgate.adapters.graph.wrappers import (
    GrpcDebugHook,
    GrpcDebugWrapperSession,
    LocalCLIDebugHook,
    LocalCLIDebugWrapperSession,
    TensorBoardDebugHook,
    TensorBoardDebugWrapperSession,
    WatchOptions,
    has_inf_or_nan,
)
from stepgate.graph.base import namespace as _namespace
from stepgate_common.recording.dump_dir import DebugDumpDir

__all__ = [
    "DebugDumpDir",
    "DumpingDebugHook",
    "DumpingDebugWrapperSession",
    "GrpcDebugHook",
    "GrpcDebugWrapperSession",
    "LocalCLIDebugHook",
    "LocalCLIDebugWrapperSession",
    "TensorBoardDebugHook",
    "TensorBoardDebugWrapperSession",
    "WatchOptions",
    "has_inf_or_nan",
]


def __getattr__(name: str) -> _typing.Any:
    raise _namespace.missing_name("tf_debug", name, __all__)
