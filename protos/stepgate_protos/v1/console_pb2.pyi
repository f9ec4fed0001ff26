from stepgate_protos.v1 import inspect_pb2 as _inspect_pb2
from stepgate_protos.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class BlockKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    BLOCK_KIND_UNSPECIFIED: _ClassVar[BlockKind]
    BLOCK_KIND_TEXT: _ClassVar[BlockKind]
    BLOCK_KIND_RECORD: _ClassVar[BlockKind]
    BLOCK_KIND_TABLE: _ClassVar[BlockKind]
    BLOCK_KIND_TREE: _ClassVar[BlockKind]
    BLOCK_KIND_TENSOR: _ClassVar[BlockKind]
    BLOCK_KIND_SERIES: _ClassVar[BlockKind]
    BLOCK_KIND_HISTOGRAM: _ClassVar[BlockKind]
    BLOCK_KIND_SOURCE: _ClassVar[BlockKind]
    BLOCK_KIND_FINDINGS: _ClassVar[BlockKind]
    BLOCK_KIND_STOP: _ClassVar[BlockKind]
    BLOCK_KIND_DOWNLOAD: _ClassVar[BlockKind]
BLOCK_KIND_UNSPECIFIED: BlockKind
BLOCK_KIND_TEXT: BlockKind
BLOCK_KIND_RECORD: BlockKind
BLOCK_KIND_TABLE: BlockKind
BLOCK_KIND_TREE: BlockKind
BLOCK_KIND_TENSOR: BlockKind
BLOCK_KIND_SERIES: BlockKind
BLOCK_KIND_HISTOGRAM: BlockKind
BLOCK_KIND_SOURCE: BlockKind
BLOCK_KIND_FINDINGS: BlockKind
BLOCK_KIND_STOP: BlockKind
BLOCK_KIND_DOWNLOAD: BlockKind

class Context(_message.Message):
    __slots__ = ("job", "rank", "stop", "settings", "pinned", "frame", "frame_of")
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    JOB_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    FRAME_FIELD_NUMBER: _ClassVar[int]
    FRAME_OF_FIELD_NUMBER: _ClassVar[int]
    job: str
    rank: int
    stop: int
    settings: _containers.ScalarMap[str, str]
    pinned: bool
    frame: int
    frame_of: str
    def __init__(self, job: _Optional[str] = ..., rank: _Optional[int] = ..., stop: _Optional[int] = ..., settings: _Optional[_Mapping[str, str]] = ..., pinned: bool = ..., frame: _Optional[int] = ..., frame_of: _Optional[str] = ...) -> None: ...

class ExecuteRequest(_message.Message):
    __slots__ = ("line", "context", "rows", "columns")
    LINE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    line: str
    context: Context
    rows: int
    columns: int
    def __init__(self, line: _Optional[str] = ..., context: _Optional[_Union[Context, _Mapping]] = ..., rows: _Optional[int] = ..., columns: _Optional[int] = ...) -> None: ...

class ExecuteResponse(_message.Message):
    __slots__ = ("command", "blocks", "error", "context", "status", "unsupported")
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    UNSUPPORTED_FIELD_NUMBER: _ClassVar[int]
    command: str
    blocks: _containers.RepeatedCompositeFieldContainer[Block]
    error: str
    context: Context
    status: str
    unsupported: bool
    def __init__(self, command: _Optional[str] = ..., blocks: _Optional[_Iterable[_Union[Block, _Mapping]]] = ..., error: _Optional[str] = ..., context: _Optional[_Union[Context, _Mapping]] = ..., status: _Optional[str] = ..., unsupported: bool = ...) -> None: ...

class Block(_message.Message):
    __slots__ = ("key", "kind", "json", "title", "columns")
    KEY_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    JSON_FIELD_NUMBER: _ClassVar[int]
    TITLE_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    key: str
    kind: BlockKind
    json: str
    title: str
    columns: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, key: _Optional[str] = ..., kind: _Optional[_Union[BlockKind, str]] = ..., json: _Optional[str] = ..., title: _Optional[str] = ..., columns: _Optional[_Iterable[str]] = ...) -> None: ...

class CompleteRequest(_message.Message):
    __slots__ = ("line", "context")
    LINE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    line: str
    context: Context
    def __init__(self, line: _Optional[str] = ..., context: _Optional[_Union[Context, _Mapping]] = ...) -> None: ...

class CompleteResponse(_message.Message):
    __slots__ = ("replace", "candidates")
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    replace: int
    candidates: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, replace: _Optional[int] = ..., candidates: _Optional[_Iterable[str]] = ...) -> None: ...

class SubscribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SubscribeResponse(_message.Message):
    __slots__ = ("job", "event", "blocks", "stop", "status", "dropped")
    JOB_FIELD_NUMBER: _ClassVar[int]
    EVENT_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    job: str
    event: str
    blocks: _containers.RepeatedCompositeFieldContainer[Block]
    stop: int
    status: str
    dropped: int
    def __init__(self, job: _Optional[str] = ..., event: _Optional[str] = ..., blocks: _Optional[_Iterable[_Union[Block, _Mapping]]] = ..., stop: _Optional[int] = ..., status: _Optional[str] = ..., dropped: _Optional[int] = ...) -> None: ...

class ReadTensorRequest(_message.Message):
    __slots__ = ("read", "context")
    READ_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    read: _inspect_pb2.ReadQuery
    context: Context
    def __init__(self, read: _Optional[_Union[_inspect_pb2.ReadQuery, _Mapping]] = ..., context: _Optional[_Union[Context, _Mapping]] = ...) -> None: ...

class ReadTensorResponse(_message.Message):
    __slots__ = ("chunk",)
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    chunk: _tensor_pb2.TensorChunk
    def __init__(self, chunk: _Optional[_Union[_tensor_pb2.TensorChunk, _Mapping]] = ...) -> None: ...
