from stepgate_protos.v1 import finding_pb2 as _finding_pb2
from stepgate_protos.v1 import history_pb2 as _history_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TensorRole(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TENSOR_ROLE_UNSPECIFIED: _ClassVar[TensorRole]
    TENSOR_ROLE_WEIGHT: _ClassVar[TensorRole]
    TENSOR_ROLE_BUFFER: _ClassVar[TensorRole]
    TENSOR_ROLE_STATE: _ClassVar[TensorRole]
    TENSOR_ROLE_INPUT: _ClassVar[TensorRole]
    TENSOR_ROLE_FORWARD: _ClassVar[TensorRole]
    TENSOR_ROLE_OUTPUT: _ClassVar[TensorRole]
    TENSOR_ROLE_LOSS: _ClassVar[TensorRole]
    TENSOR_ROLE_BACKWARD: _ClassVar[TensorRole]
    TENSOR_ROLE_GRADIENT: _ClassVar[TensorRole]
    TENSOR_ROLE_UPDATED: _ClassVar[TensorRole]
TENSOR_ROLE_UNSPECIFIED: TensorRole
TENSOR_ROLE_WEIGHT: TensorRole
TENSOR_ROLE_BUFFER: TensorRole
TENSOR_ROLE_STATE: TensorRole
TENSOR_ROLE_INPUT: TensorRole
TENSOR_ROLE_FORWARD: TensorRole
TENSOR_ROLE_OUTPUT: TensorRole
TENSOR_ROLE_LOSS: TensorRole
TENSOR_ROLE_BACKWARD: TensorRole
TENSOR_ROLE_GRADIENT: TensorRole
TENSOR_ROLE_UPDATED: TensorRole

class TracedStep(_message.Message):
    __slots__ = ("version", "framework", "program", "rank", "world_size", "step", "is_first", "tensors", "lines", "random_state", "rows", "notes")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FRAMEWORK_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    IS_FIRST_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    LINES_FIELD_NUMBER: _ClassVar[int]
    RANDOM_STATE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    version: int
    framework: str
    program: str
    rank: int
    world_size: int
    step: int
    is_first: bool
    tensors: _containers.RepeatedCompositeFieldContainer[TracedTensor]
    lines: _containers.RepeatedCompositeFieldContainer[_finding_pb2.Location]
    random_state: str
    rows: _containers.RepeatedCompositeFieldContainer[_history_pb2.Rows]
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, version: _Optional[int] = ..., framework: _Optional[str] = ..., program: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., step: _Optional[int] = ..., is_first: bool = ..., tensors: _Optional[_Iterable[_Union[TracedTensor, _Mapping]]] = ..., lines: _Optional[_Iterable[_Union[_finding_pb2.Location, _Mapping]]] = ..., random_state: _Optional[str] = ..., rows: _Optional[_Iterable[_Union[_history_pb2.Rows, _Mapping]]] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

class TracedTensor(_message.Message):
    __slots__ = ("role", "name", "module", "call", "op", "output", "micro_batch", "inputs", "forward", "line", "settings", "epsilon", "random", "opaque", "received", "sketch")
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ROLE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    MODULE_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCH_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    FORWARD_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    RANDOM_FIELD_NUMBER: _ClassVar[int]
    OPAQUE_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    SKETCH_FIELD_NUMBER: _ClassVar[int]
    role: TensorRole
    name: str
    module: str
    call: int
    op: str
    output: int
    micro_batch: int
    inputs: _containers.RepeatedScalarFieldContainer[int]
    forward: int
    line: int
    settings: _containers.ScalarMap[str, str]
    epsilon: float
    random: bool
    opaque: bool
    received: bool
    sketch: Sketch
    def __init__(self, role: _Optional[_Union[TensorRole, str]] = ..., name: _Optional[str] = ..., module: _Optional[str] = ..., call: _Optional[int] = ..., op: _Optional[str] = ..., output: _Optional[int] = ..., micro_batch: _Optional[int] = ..., inputs: _Optional[_Iterable[int]] = ..., forward: _Optional[int] = ..., line: _Optional[int] = ..., settings: _Optional[_Mapping[str, str]] = ..., epsilon: _Optional[float] = ..., random: bool = ..., opaque: bool = ..., received: bool = ..., sketch: _Optional[_Union[Sketch, _Mapping]] = ...) -> None: ...

class Sketch(_message.Message):
    __slots__ = ("dtype", "shape", "projections", "squares", "nan", "checksum", "piece", "first_rank", "is_term")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    PROJECTIONS_FIELD_NUMBER: _ClassVar[int]
    SQUARES_FIELD_NUMBER: _ClassVar[int]
    NAN_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    FIRST_RANK_FIELD_NUMBER: _ClassVar[int]
    IS_TERM_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    projections: bytes
    squares: float
    nan: int
    checksum: int
    piece: str
    first_rank: int
    is_term: bool
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., projections: _Optional[bytes] = ..., squares: _Optional[float] = ..., nan: _Optional[int] = ..., checksum: _Optional[int] = ..., piece: _Optional[str] = ..., first_rank: _Optional[int] = ..., is_term: bool = ...) -> None: ...
