from stepgate_protos.v1 import history_pb2 as _history_pb2
from stepgate_protos.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Location(_message.Message):
    __slots__ = ("file", "line", "function", "text")
    FILE_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    file: str
    line: int
    function: str
    text: str
    def __init__(self, file: _Optional[str] = ..., line: _Optional[int] = ..., function: _Optional[str] = ..., text: _Optional[str] = ...) -> None: ...

class Finding(_message.Message):
    __slots__ = ("id", "kind", "rank", "step", "phase", "subject", "op", "location", "message", "evidence", "fix", "inputs", "path", "secondary", "consequences", "handled", "time", "kept", "micro_batch", "micro_batches", "warning", "via", "stacks", "attempt", "rows", "whole_batch", "layers", "skipped", "excess", "frames", "spared")
    ID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    LOCATION_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    FIX_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    SECONDARY_FIELD_NUMBER: _ClassVar[int]
    CONSEQUENCES_FIELD_NUMBER: _ClassVar[int]
    HANDLED_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCH_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCHES_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    VIA_FIELD_NUMBER: _ClassVar[int]
    STACKS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    WHOLE_BATCH_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    EXCESS_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    SPARED_FIELD_NUMBER: _ClassVar[int]
    id: int
    kind: str
    rank: int
    step: int
    phase: str
    subject: str
    op: str
    location: Location
    message: str
    evidence: str
    fix: str
    inputs: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorStats]
    path: _containers.RepeatedScalarFieldContainer[str]
    secondary: bool
    consequences: _containers.RepeatedScalarFieldContainer[str]
    handled: bool
    time: float
    kept: bool
    micro_batch: int
    micro_batches: int
    warning: bool
    via: str
    stacks: _containers.RepeatedCompositeFieldContainer[RankStack]
    attempt: int
    rows: _history_pb2.Rows
    whole_batch: bool
    layers: _containers.RepeatedCompositeFieldContainer[_history_pb2.LayerChange]
    skipped: bool
    excess: float
    frames: _containers.RepeatedCompositeFieldContainer[FrameVariables]
    spared: bool
    def __init__(self, id: _Optional[int] = ..., kind: _Optional[str] = ..., rank: _Optional[int] = ..., step: _Optional[int] = ..., phase: _Optional[str] = ..., subject: _Optional[str] = ..., op: _Optional[str] = ..., location: _Optional[_Union[Location, _Mapping]] = ..., message: _Optional[str] = ..., evidence: _Optional[str] = ..., fix: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[_tensor_pb2.TensorStats, _Mapping]]] = ..., path: _Optional[_Iterable[str]] = ..., secondary: bool = ..., consequences: _Optional[_Iterable[str]] = ..., handled: bool = ..., time: _Optional[float] = ..., kept: bool = ..., micro_batch: _Optional[int] = ..., micro_batches: _Optional[int] = ..., warning: bool = ..., via: _Optional[str] = ..., stacks: _Optional[_Iterable[_Union[RankStack, _Mapping]]] = ..., attempt: _Optional[int] = ..., rows: _Optional[_Union[_history_pb2.Rows, _Mapping]] = ..., whole_batch: bool = ..., layers: _Optional[_Iterable[_Union[_history_pb2.LayerChange, _Mapping]]] = ..., skipped: bool = ..., excess: _Optional[float] = ..., frames: _Optional[_Iterable[_Union[FrameVariables, _Mapping]]] = ..., spared: bool = ...) -> None: ...

class FrameVariables(_message.Message):
    __slots__ = ("location", "variables")
    LOCATION_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    location: Location
    variables: _containers.RepeatedCompositeFieldContainer[ShownValue]
    def __init__(self, location: _Optional[_Union[Location, _Mapping]] = ..., variables: _Optional[_Iterable[_Union[ShownValue, _Mapping]]] = ...) -> None: ...

class ShownValue(_message.Message):
    __slots__ = ("depth", "name", "value", "bad")
    DEPTH_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    BAD_FIELD_NUMBER: _ClassVar[int]
    depth: int
    name: str
    value: str
    bad: bool
    def __init__(self, depth: _Optional[int] = ..., name: _Optional[str] = ..., value: _Optional[str] = ..., bad: bool = ...) -> None: ...

class RankStack(_message.Message):
    __slots__ = ("ranks", "process", "calling", "frames")
    RANKS_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    CALLING_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    ranks: _containers.RepeatedScalarFieldContainer[int]
    process: str
    calling: str
    frames: _containers.RepeatedCompositeFieldContainer[Location]
    def __init__(self, ranks: _Optional[_Iterable[int]] = ..., process: _Optional[str] = ..., calling: _Optional[str] = ..., frames: _Optional[_Iterable[_Union[Location, _Mapping]]] = ...) -> None: ...
