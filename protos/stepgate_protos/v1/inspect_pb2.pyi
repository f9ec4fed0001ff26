from stepgate_protos.v1 import finding_pb2 as _finding_pb2
from stepgate_protos.v1 import history_pb2 as _history_pb2
from stepgate_protos.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Query(_message.Message):
    __slots__ = ("id", "stop", "graph", "stats", "match", "preview", "read", "trace", "source", "profile", "write", "stacks", "snapshot", "invitation", "roster", "rewind", "optimizers", "script", "line")
    ID_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    MATCH_FIELD_NUMBER: _ClassVar[int]
    PREVIEW_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    PROFILE_FIELD_NUMBER: _ClassVar[int]
    WRITE_FIELD_NUMBER: _ClassVar[int]
    STACKS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    INVITATION_FIELD_NUMBER: _ClassVar[int]
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    REWIND_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZERS_FIELD_NUMBER: _ClassVar[int]
    SCRIPT_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    id: int
    stop: int
    graph: GraphQuery
    stats: StatsQuery
    match: MatchQuery
    preview: PreviewQuery
    read: ReadQuery
    trace: TraceQuery
    source: SourceQuery
    profile: ProfileQuery
    write: WriteQuery
    stacks: StacksQuery
    snapshot: SnapshotQuery
    invitation: ReplayInvitation
    roster: ReplayRoster
    rewind: RewindQuery
    optimizers: OptimizerQuery
    script: ScriptQuery
    line: _finding_pb2.Location
    def __init__(self, id: _Optional[int] = ..., stop: _Optional[int] = ..., graph: _Optional[_Union[GraphQuery, _Mapping]] = ..., stats: _Optional[_Union[StatsQuery, _Mapping]] = ..., match: _Optional[_Union[MatchQuery, _Mapping]] = ..., preview: _Optional[_Union[PreviewQuery, _Mapping]] = ..., read: _Optional[_Union[ReadQuery, _Mapping]] = ..., trace: _Optional[_Union[TraceQuery, _Mapping]] = ..., source: _Optional[_Union[SourceQuery, _Mapping]] = ..., profile: _Optional[_Union[ProfileQuery, _Mapping]] = ..., write: _Optional[_Union[WriteQuery, _Mapping]] = ..., stacks: _Optional[_Union[StacksQuery, _Mapping]] = ..., snapshot: _Optional[_Union[SnapshotQuery, _Mapping]] = ..., invitation: _Optional[_Union[ReplayInvitation, _Mapping]] = ..., roster: _Optional[_Union[ReplayRoster, _Mapping]] = ..., rewind: _Optional[_Union[RewindQuery, _Mapping]] = ..., optimizers: _Optional[_Union[OptimizerQuery, _Mapping]] = ..., script: _Optional[_Union[ScriptQuery, _Mapping]] = ..., line: _Optional[_Union[_finding_pb2.Location, _Mapping]] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("id", "error", "graph", "stats", "matches", "preview", "trace", "source", "profile", "stacks", "snapshot", "optimizers", "script", "line", "unsupported")
    ID_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    MATCHES_FIELD_NUMBER: _ClassVar[int]
    PREVIEW_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    PROFILE_FIELD_NUMBER: _ClassVar[int]
    STACKS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZERS_FIELD_NUMBER: _ClassVar[int]
    SCRIPT_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    UNSUPPORTED_FIELD_NUMBER: _ClassVar[int]
    id: int
    error: str
    graph: Graph
    stats: StatsList
    matches: NameList
    preview: Preview
    trace: _finding_pb2.Finding
    source: Source
    profile: Profile
    stacks: Stacks
    snapshot: Snapshot
    optimizers: _history_pb2.OptimizerSettings
    script: ScriptAnswer
    line: LineAnswer
    unsupported: bool
    def __init__(self, id: _Optional[int] = ..., error: _Optional[str] = ..., graph: _Optional[_Union[Graph, _Mapping]] = ..., stats: _Optional[_Union[StatsList, _Mapping]] = ..., matches: _Optional[_Union[NameList, _Mapping]] = ..., preview: _Optional[_Union[Preview, _Mapping]] = ..., trace: _Optional[_Union[_finding_pb2.Finding, _Mapping]] = ..., source: _Optional[_Union[Source, _Mapping]] = ..., profile: _Optional[_Union[Profile, _Mapping]] = ..., stacks: _Optional[_Union[Stacks, _Mapping]] = ..., snapshot: _Optional[_Union[Snapshot, _Mapping]] = ..., optimizers: _Optional[_Union[_history_pb2.OptimizerSettings, _Mapping]] = ..., script: _Optional[_Union[ScriptAnswer, _Mapping]] = ..., line: _Optional[_Union[LineAnswer, _Mapping]] = ..., unsupported: bool = ...) -> None: ...

class GraphQuery(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatsQuery(_message.Message):
    __slots__ = ("tensors", "bins", "fingerprint", "span")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    BINS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedScalarFieldContainer[str]
    bins: int
    fingerprint: bool
    span: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, tensors: _Optional[_Iterable[str]] = ..., bins: _Optional[int] = ..., fingerprint: bool = ..., span: _Optional[_Iterable[float]] = ...) -> None: ...

class MatchQuery(_message.Message):
    __slots__ = ("filter",)
    FILTER_FIELD_NUMBER: _ClassVar[int]
    filter: str
    def __init__(self, filter: _Optional[str] = ...) -> None: ...

class PreviewQuery(_message.Message):
    __slots__ = ("expression", "whole", "ranges", "width")
    EXPRESSION_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    RANGES_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    expression: str
    whole: bool
    ranges: _containers.RepeatedScalarFieldContainer[float]
    width: int
    def __init__(self, expression: _Optional[str] = ..., whole: bool = ..., ranges: _Optional[_Iterable[float]] = ..., width: _Optional[int] = ...) -> None: ...

class ReadQuery(_message.Message):
    __slots__ = ("expression", "reproduction", "region")
    EXPRESSION_FIELD_NUMBER: _ClassVar[int]
    REPRODUCTION_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    expression: str
    reproduction: bool
    region: Region
    def __init__(self, expression: _Optional[str] = ..., reproduction: bool = ..., region: _Optional[_Union[Region, _Mapping]] = ...) -> None: ...

class Region(_message.Message):
    __slots__ = ("tensor", "axes")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    tensor: str
    axes: _containers.RepeatedCompositeFieldContainer[Indices]
    def __init__(self, tensor: _Optional[str] = ..., axes: _Optional[_Iterable[_Union[Indices, _Mapping]]] = ...) -> None: ...

class Indices(_message.Message):
    __slots__ = ("ranges",)
    RANGES_FIELD_NUMBER: _ClassVar[int]
    ranges: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ranges: _Optional[_Iterable[int]] = ...) -> None: ...

class ReplayInvitation(_message.Message):
    __slots__ = ("round", "step", "micro_batch")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCH_FIELD_NUMBER: _ClassVar[int]
    round: int
    step: int
    micro_batch: int
    def __init__(self, round: _Optional[int] = ..., step: _Optional[int] = ..., micro_batch: _Optional[int] = ...) -> None: ...

class ReplayRoster(_message.Message):
    __slots__ = ("round", "request", "ranks", "micro_batch")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCH_FIELD_NUMBER: _ClassVar[int]
    round: int
    request: int
    ranks: _containers.RepeatedScalarFieldContainer[int]
    micro_batch: int
    def __init__(self, round: _Optional[int] = ..., request: _Optional[int] = ..., ranks: _Optional[_Iterable[int]] = ..., micro_batch: _Optional[int] = ...) -> None: ...

class TraceQuery(_message.Message):
    __slots__ = ("tensor",)
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    tensor: str
    def __init__(self, tensor: _Optional[str] = ...) -> None: ...

class SourceQuery(_message.Message):
    __slots__ = ("file",)
    FILE_FIELD_NUMBER: _ClassVar[int]
    file: str
    def __init__(self, file: _Optional[str] = ...) -> None: ...

class ProfileQuery(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WriteQuery(_message.Message):
    __slots__ = ("change_id", "tensor", "expression", "dry_run")
    CHANGE_ID_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    EXPRESSION_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    change_id: str
    tensor: str
    expression: str
    dry_run: bool
    def __init__(self, change_id: _Optional[str] = ..., tensor: _Optional[str] = ..., expression: _Optional[str] = ..., dry_run: bool = ...) -> None: ...

class StacksQuery(_message.Message):
    __slots__ = ("libraries", "work")
    LIBRARIES_FIELD_NUMBER: _ClassVar[int]
    WORK_FIELD_NUMBER: _ClassVar[int]
    libraries: bool
    work: bool
    def __init__(self, libraries: bool = ..., work: bool = ...) -> None: ...

class ScriptQuery(_message.Message):
    __slots__ = ("frame", "libraries", "within", "stuck", "depth", "expression", "statement")
    FRAME_FIELD_NUMBER: _ClassVar[int]
    LIBRARIES_FIELD_NUMBER: _ClassVar[int]
    WITHIN_FIELD_NUMBER: _ClassVar[int]
    STUCK_FIELD_NUMBER: _ClassVar[int]
    DEPTH_FIELD_NUMBER: _ClassVar[int]
    EXPRESSION_FIELD_NUMBER: _ClassVar[int]
    STATEMENT_FIELD_NUMBER: _ClassVar[int]
    frame: int
    libraries: bool
    within: _finding_pb2.Location
    stuck: bool
    depth: int
    expression: str
    statement: str
    def __init__(self, frame: _Optional[int] = ..., libraries: bool = ..., within: _Optional[_Union[_finding_pb2.Location, _Mapping]] = ..., stuck: bool = ..., depth: _Optional[int] = ..., expression: _Optional[str] = ..., statement: _Optional[str] = ...) -> None: ...

class ScriptAnswer(_message.Message):
    __slots__ = ("values", "is_tensor", "graph_tensor", "unknown", "fingerprint", "output")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    IS_TENSOR_FIELD_NUMBER: _ClassVar[int]
    GRAPH_TENSOR_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedCompositeFieldContainer[_finding_pb2.ShownValue]
    is_tensor: bool
    graph_tensor: str
    unknown: str
    fingerprint: int
    output: str
    def __init__(self, values: _Optional[_Iterable[_Union[_finding_pb2.ShownValue, _Mapping]]] = ..., is_tensor: bool = ..., graph_tensor: _Optional[str] = ..., unknown: _Optional[str] = ..., fingerprint: _Optional[int] = ..., output: _Optional[str] = ...) -> None: ...

class LineAnswer(_message.Message):
    __slots__ = ("files", "in_library", "lines", "is_over")
    FILES_FIELD_NUMBER: _ClassVar[int]
    IN_LIBRARY_FIELD_NUMBER: _ClassVar[int]
    LINES_FIELD_NUMBER: _ClassVar[int]
    IS_OVER_FIELD_NUMBER: _ClassVar[int]
    files: _containers.RepeatedScalarFieldContainer[str]
    in_library: bool
    lines: _containers.RepeatedScalarFieldContainer[int]
    is_over: bool
    def __init__(self, files: _Optional[_Iterable[str]] = ..., in_library: bool = ..., lines: _Optional[_Iterable[int]] = ..., is_over: bool = ...) -> None: ...

class SnapshotQuery(_message.Message):
    __slots__ = ("max_bytes", "finding", "received")
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    FINDING_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    max_bytes: int
    finding: int
    received: bool
    def __init__(self, max_bytes: _Optional[int] = ..., finding: _Optional[int] = ..., received: bool = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("graph", "tensors", "sources", "replayed", "run", "epoch")
    class SourcesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Source
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Source, _Mapping]] = ...) -> None: ...
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    REPLAYED_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    graph: Graph
    tensors: _containers.RepeatedCompositeFieldContainer[SavedTensor]
    sources: _containers.MessageMap[str, Source]
    replayed: bool
    run: int
    epoch: int
    def __init__(self, graph: _Optional[_Union[Graph, _Mapping]] = ..., tensors: _Optional[_Iterable[_Union[SavedTensor, _Mapping]]] = ..., sources: _Optional[_Mapping[str, Source]] = ..., replayed: bool = ..., run: _Optional[int] = ..., epoch: _Optional[int] = ...) -> None: ...

class SavedTensor(_message.Message):
    __slots__ = ("stats", "npy")
    STATS_FIELD_NUMBER: _ClassVar[int]
    NPY_FIELD_NUMBER: _ClassVar[int]
    stats: _tensor_pb2.TensorStats
    npy: bytes
    def __init__(self, stats: _Optional[_Union[_tensor_pb2.TensorStats, _Mapping]] = ..., npy: _Optional[bytes] = ...) -> None: ...

class Graph(_message.Message):
    __slots__ = ("nodes", "stacks", "fetches", "feeds", "loss", "training", "notes", "steps_per_epoch", "partial", "micro_batch", "micro_batches")
    NODES_FIELD_NUMBER: _ClassVar[int]
    STACKS_FIELD_NUMBER: _ClassVar[int]
    FETCHES_FIELD_NUMBER: _ClassVar[int]
    FEEDS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    STEPS_PER_EPOCH_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCH_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCHES_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    stacks: _containers.RepeatedCompositeFieldContainer[Stack]
    fetches: _containers.RepeatedScalarFieldContainer[str]
    feeds: _containers.RepeatedScalarFieldContainer[str]
    loss: str
    training: bool
    notes: _containers.RepeatedScalarFieldContainer[str]
    steps_per_epoch: float
    partial: bool
    micro_batch: int
    micro_batches: int
    def __init__(self, nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., stacks: _Optional[_Iterable[_Union[Stack, _Mapping]]] = ..., fetches: _Optional[_Iterable[str]] = ..., feeds: _Optional[_Iterable[str]] = ..., loss: _Optional[str] = ..., training: bool = ..., notes: _Optional[_Iterable[str]] = ..., steps_per_epoch: _Optional[float] = ..., partial: bool = ..., micro_batch: _Optional[int] = ..., micro_batches: _Optional[int] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ("name", "type", "role", "inputs", "outputs", "control_inputs", "stack", "attributes", "why_not", "run_count", "fills")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    CONTROL_INPUTS_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    WHY_NOT_FIELD_NUMBER: _ClassVar[int]
    RUN_COUNT_FIELD_NUMBER: _ClassVar[int]
    FILLS_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: str
    role: str
    inputs: _containers.RepeatedScalarFieldContainer[str]
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    control_inputs: _containers.RepeatedScalarFieldContainer[str]
    stack: int
    attributes: _containers.ScalarMap[str, str]
    why_not: str
    run_count: int
    fills: bool
    def __init__(self, name: _Optional[str] = ..., type: _Optional[str] = ..., role: _Optional[str] = ..., inputs: _Optional[_Iterable[str]] = ..., outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., control_inputs: _Optional[_Iterable[str]] = ..., stack: _Optional[int] = ..., attributes: _Optional[_Mapping[str, str]] = ..., why_not: _Optional[str] = ..., run_count: _Optional[int] = ..., fills: bool = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("name", "dtype", "shape", "unknown_rank")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_RANK_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    unknown_rank: bool
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., unknown_rank: bool = ...) -> None: ...

class Stack(_message.Message):
    __slots__ = ("frames",)
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.RepeatedCompositeFieldContainer[_finding_pb2.Location]
    def __init__(self, frames: _Optional[_Iterable[_Union[_finding_pb2.Location, _Mapping]]] = ...) -> None: ...

class StatsList(_message.Message):
    __slots__ = ("tensors",)
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorStats]
    def __init__(self, tensors: _Optional[_Iterable[_Union[_tensor_pb2.TensorStats, _Mapping]]] = ...) -> None: ...

class NameList(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class Preview(_message.Message):
    __slots__ = ("stats", "text", "highlights", "in_range", "value")
    STATS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    HIGHLIGHTS_FIELD_NUMBER: _ClassVar[int]
    IN_RANGE_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    stats: _tensor_pb2.TensorStats
    text: str
    highlights: _containers.RepeatedScalarFieldContainer[int]
    in_range: int
    value: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorChunk]
    def __init__(self, stats: _Optional[_Union[_tensor_pb2.TensorStats, _Mapping]] = ..., text: _Optional[str] = ..., highlights: _Optional[_Iterable[int]] = ..., in_range: _Optional[int] = ..., value: _Optional[_Iterable[_Union[_tensor_pb2.TensorChunk, _Mapping]]] = ...) -> None: ...

class Source(_message.Message):
    __slots__ = ("lines",)
    LINES_FIELD_NUMBER: _ClassVar[int]
    lines: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, lines: _Optional[_Iterable[str]] = ...) -> None: ...

class Profile(_message.Message):
    __slots__ = ("seconds",)
    class SecondsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    seconds: _containers.ScalarMap[str, float]
    def __init__(self, seconds: _Optional[_Mapping[str, float]] = ...) -> None: ...

class Stacks(_message.Message):
    __slots__ = ("training", "calling", "long_task", "loading", "loader", "cpu_seconds", "written_bytes", "interactive", "other_work")
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    CALLING_FIELD_NUMBER: _ClassVar[int]
    LONG_TASK_FIELD_NUMBER: _ClassVar[int]
    LOADING_FIELD_NUMBER: _ClassVar[int]
    LOADER_FIELD_NUMBER: _ClassVar[int]
    CPU_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    INTERACTIVE_FIELD_NUMBER: _ClassVar[int]
    OTHER_WORK_FIELD_NUMBER: _ClassVar[int]
    training: _containers.RepeatedCompositeFieldContainer[_finding_pb2.Location]
    calling: str
    long_task: str
    loading: bool
    loader: _finding_pb2.RankStack
    cpu_seconds: float
    written_bytes: int
    interactive: bool
    other_work: str
    def __init__(self, training: _Optional[_Iterable[_Union[_finding_pb2.Location, _Mapping]]] = ..., calling: _Optional[str] = ..., long_task: _Optional[str] = ..., loading: bool = ..., loader: _Optional[_Union[_finding_pb2.RankStack, _Mapping]] = ..., cpu_seconds: _Optional[float] = ..., written_bytes: _Optional[int] = ..., interactive: bool = ..., other_work: _Optional[str] = ...) -> None: ...

class RewindQuery(_message.Message):
    __slots__ = ("step",)
    STEP_FIELD_NUMBER: _ClassVar[int]
    step: int
    def __init__(self, step: _Optional[int] = ...) -> None: ...

class OptimizerQuery(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
