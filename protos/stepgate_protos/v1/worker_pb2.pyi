from stepgate_protos.v1 import finding_pb2 as _finding_pb2
from stepgate_protos.v1 import history_pb2 as _history_pb2
from stepgate_protos.v1 import inspect_pb2 as _inspect_pb2
from stepgate_protos.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Firing(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FIRING_UNSPECIFIED: _ClassVar[Firing]
    FIRING_BEFORE_LINE: _ClassVar[Firing]
    FIRING_EITHER: _ClassVar[Firing]

class Place(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PLACE_UNSPECIFIED: _ClassVar[Place]
    PLACE_GATE: _ClassVar[Place]
    PLACE_RUN: _ClassVar[Place]
    PLACE_OP: _ClassVar[Place]
    PLACE_UPDATE: _ClassVar[Place]
    PLACE_ERROR: _ClassVar[Place]
    PLACE_LINE: _ClassVar[Place]

class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REASON_UNSPECIFIED: _ClassVar[Reason]
    REASON_GATE: _ClassVar[Reason]
    REASON_GOAL: _ClassVar[Reason]
    REASON_BREAKPOINT: _ClassVar[Reason]
    REASON_FAULT: _ClassVar[Reason]
FIRING_UNSPECIFIED: Firing
FIRING_BEFORE_LINE: Firing
FIRING_EITHER: Firing
PLACE_UNSPECIFIED: Place
PLACE_GATE: Place
PLACE_RUN: Place
PLACE_OP: Place
PLACE_UPDATE: Place
PLACE_ERROR: Place
PLACE_LINE: Place
REASON_UNSPECIFIED: Reason
REASON_GATE: Reason
REASON_GOAL: Reason
REASON_BREAKPOINT: Reason
REASON_FAULT: Reason

class LinkRequest(_message.Message):
    __slots__ = ("hello", "status", "summary", "findings", "answers")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    FINDINGS_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    status: Status
    summary: Summary
    findings: _containers.RepeatedCompositeFieldContainer[_finding_pb2.Finding]
    answers: _containers.RepeatedCompositeFieldContainer[_inspect_pb2.Answer]
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., status: _Optional[_Union[Status, _Mapping]] = ..., summary: _Optional[_Union[Summary, _Mapping]] = ..., findings: _Optional[_Iterable[_Union[_finding_pb2.Finding, _Mapping]]] = ..., answers: _Optional[_Iterable[_Union[_inspect_pb2.Answer, _Mapping]]] = ...) -> None: ...

class LinkResponse(_message.Message):
    __slots__ = ("directive", "query", "attended")
    DIRECTIVE_FIELD_NUMBER: _ClassVar[int]
    QUERY_FIELD_NUMBER: _ClassVar[int]
    ATTENDED_FIELD_NUMBER: _ClassVar[int]
    directive: Directive
    query: _inspect_pb2.Query
    attended: bool
    def __init__(self, directive: _Optional[_Union[Directive, _Mapping]] = ..., query: _Optional[_Union[_inspect_pb2.Query, _Mapping]] = ..., attended: bool = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("incarnation", "job", "launch", "rank", "world_size", "host", "pid", "framework", "program", "starting", "directive", "master", "master_aliases", "launchers", "restarts", "monitored", "lease_seconds", "offers")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    FRAMEWORK_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    STARTING_FIELD_NUMBER: _ClassVar[int]
    DIRECTIVE_FIELD_NUMBER: _ClassVar[int]
    MASTER_FIELD_NUMBER: _ClassVar[int]
    MASTER_ALIASES_FIELD_NUMBER: _ClassVar[int]
    LAUNCHERS_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_FIELD_NUMBER: _ClassVar[int]
    MONITORED_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    OFFERS_FIELD_NUMBER: _ClassVar[int]
    incarnation: str
    job: str
    launch: str
    rank: int
    world_size: int
    host: str
    pid: int
    framework: str
    program: str
    starting: bool
    directive: Directive
    master: _containers.RepeatedScalarFieldContainer[str]
    master_aliases: _containers.RepeatedScalarFieldContainer[str]
    launchers: _containers.RepeatedScalarFieldContainer[str]
    restarts: _containers.RepeatedScalarFieldContainer[str]
    monitored: bool
    lease_seconds: float
    offers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, incarnation: _Optional[str] = ..., job: _Optional[str] = ..., launch: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., framework: _Optional[str] = ..., program: _Optional[str] = ..., starting: bool = ..., directive: _Optional[_Union[Directive, _Mapping]] = ..., master: _Optional[_Iterable[str]] = ..., master_aliases: _Optional[_Iterable[str]] = ..., launchers: _Optional[_Iterable[str]] = ..., restarts: _Optional[_Iterable[str]] = ..., monitored: bool = ..., lease_seconds: _Optional[float] = ..., offers: _Optional[_Iterable[str]] = ...) -> None: ...

class Directive(_message.Message):
    __slots__ = ("seq", "hold_at", "breakpoints", "watches", "stop_on_fault", "goal", "released", "skip_step", "abort", "batch_seconds", "evidence_bytes", "every_op", "stop_on_nan", "held", "first_step", "orders", "keep_before")
    SEQ_FIELD_NUMBER: _ClassVar[int]
    HOLD_AT_FIELD_NUMBER: _ClassVar[int]
    BREAKPOINTS_FIELD_NUMBER: _ClassVar[int]
    WATCHES_FIELD_NUMBER: _ClassVar[int]
    STOP_ON_FAULT_FIELD_NUMBER: _ClassVar[int]
    GOAL_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    SKIP_STEP_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    BATCH_SECONDS_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_BYTES_FIELD_NUMBER: _ClassVar[int]
    EVERY_OP_FIELD_NUMBER: _ClassVar[int]
    STOP_ON_NAN_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    ORDERS_FIELD_NUMBER: _ClassVar[int]
    KEEP_BEFORE_FIELD_NUMBER: _ClassVar[int]
    seq: int
    hold_at: int
    breakpoints: _containers.RepeatedCompositeFieldContainer[Breakpoint]
    watches: _containers.RepeatedScalarFieldContainer[str]
    stop_on_fault: bool
    goal: Goal
    released: int
    skip_step: int
    abort: bool
    batch_seconds: float
    evidence_bytes: int
    every_op: bool
    stop_on_nan: bool
    held: bool
    first_step: int
    orders: StandingOrders
    keep_before: int
    def __init__(self, seq: _Optional[int] = ..., hold_at: _Optional[int] = ..., breakpoints: _Optional[_Iterable[_Union[Breakpoint, _Mapping]]] = ..., watches: _Optional[_Iterable[str]] = ..., stop_on_fault: bool = ..., goal: _Optional[_Union[Goal, _Mapping]] = ..., released: _Optional[int] = ..., skip_step: _Optional[int] = ..., abort: bool = ..., batch_seconds: _Optional[float] = ..., evidence_bytes: _Optional[int] = ..., every_op: bool = ..., stop_on_nan: bool = ..., held: bool = ..., first_step: _Optional[int] = ..., orders: _Optional[_Union[StandingOrders, _Mapping]] = ..., keep_before: _Optional[int] = ...) -> None: ...

class StandingOrders(_message.Message):
    __slots__ = ("breakpoints", "skips", "keep_every", "keep_count", "keep_bytes")
    BREAKPOINTS_FIELD_NUMBER: _ClassVar[int]
    SKIPS_FIELD_NUMBER: _ClassVar[int]
    KEEP_EVERY_FIELD_NUMBER: _ClassVar[int]
    KEEP_COUNT_FIELD_NUMBER: _ClassVar[int]
    KEEP_BYTES_FIELD_NUMBER: _ClassVar[int]
    breakpoints: _containers.RepeatedCompositeFieldContainer[Breakpoint]
    skips: int
    keep_every: int
    keep_count: int
    keep_bytes: int
    def __init__(self, breakpoints: _Optional[_Iterable[_Union[Breakpoint, _Mapping]]] = ..., skips: _Optional[int] = ..., keep_every: _Optional[int] = ..., keep_count: _Optional[int] = ..., keep_bytes: _Optional[int] = ...) -> None: ...

class Goal(_message.Message):
    __slots__ = ("id", "runs", "ops", "until", "epoch", "idle_runs", "filter", "name_pattern", "exclude_pattern", "type_pattern", "dtype_pattern", "ignore_breakpoints", "line_move")
    ID_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    OPS_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    IDLE_RUNS_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    NAME_PATTERN_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_PATTERN_FIELD_NUMBER: _ClassVar[int]
    TYPE_PATTERN_FIELD_NUMBER: _ClassVar[int]
    DTYPE_PATTERN_FIELD_NUMBER: _ClassVar[int]
    IGNORE_BREAKPOINTS_FIELD_NUMBER: _ClassVar[int]
    LINE_MOVE_FIELD_NUMBER: _ClassVar[int]
    id: int
    runs: int
    ops: int
    until: str
    epoch: int
    idle_runs: int
    filter: str
    name_pattern: str
    exclude_pattern: str
    type_pattern: str
    dtype_pattern: str
    ignore_breakpoints: bool
    line_move: LineMove
    def __init__(self, id: _Optional[int] = ..., runs: _Optional[int] = ..., ops: _Optional[int] = ..., until: _Optional[str] = ..., epoch: _Optional[int] = ..., idle_runs: _Optional[int] = ..., filter: _Optional[str] = ..., name_pattern: _Optional[str] = ..., exclude_pattern: _Optional[str] = ..., type_pattern: _Optional[str] = ..., dtype_pattern: _Optional[str] = ..., ignore_breakpoints: bool = ..., line_move: _Optional[_Union[LineMove, _Mapping]] = ...) -> None: ...

class LineMove(_message.Message):
    __slots__ = ("start", "frame", "libraries", "finish")
    START_FIELD_NUMBER: _ClassVar[int]
    FRAME_FIELD_NUMBER: _ClassVar[int]
    LIBRARIES_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    start: _finding_pb2.Location
    frame: int
    libraries: bool
    finish: bool
    def __init__(self, start: _Optional[_Union[_finding_pb2.Location, _Mapping]] = ..., frame: _Optional[int] = ..., libraries: bool = ..., finish: bool = ...) -> None: ...

class Breakpoint(_message.Message):
    __slots__ = ("id", "op", "line", "step", "check", "figure", "condition", "firing", "in_library", "rank")
    ID_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    CHECK_FIELD_NUMBER: _ClassVar[int]
    FIGURE_FIELD_NUMBER: _ClassVar[int]
    CONDITION_FIELD_NUMBER: _ClassVar[int]
    FIRING_FIELD_NUMBER: _ClassVar[int]
    IN_LIBRARY_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    id: int
    op: str
    line: _finding_pb2.Location
    step: int
    check: str
    figure: str
    condition: str
    firing: Firing
    in_library: bool
    rank: int
    def __init__(self, id: _Optional[int] = ..., op: _Optional[str] = ..., line: _Optional[_Union[_finding_pb2.Location, _Mapping]] = ..., step: _Optional[int] = ..., check: _Optional[str] = ..., figure: _Optional[str] = ..., condition: _Optional[str] = ..., firing: _Optional[_Union[Firing, str]] = ..., in_library: bool = ..., rank: _Optional[int] = ...) -> None: ...

class Position(_message.Message):
    __slots__ = ("step", "run", "epoch", "training", "step_runs", "first_step", "step_told", "in_step")
    STEP_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    STEP_RUNS_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    STEP_TOLD_FIELD_NUMBER: _ClassVar[int]
    IN_STEP_FIELD_NUMBER: _ClassVar[int]
    step: int
    run: int
    epoch: int
    training: bool
    step_runs: int
    first_step: int
    step_told: bool
    in_step: bool
    def __init__(self, step: _Optional[int] = ..., run: _Optional[int] = ..., epoch: _Optional[int] = ..., training: bool = ..., step_runs: _Optional[int] = ..., first_step: _Optional[int] = ..., step_told: bool = ..., in_step: bool = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("seq", "next_gate", "position", "stop", "collective", "idle_seconds", "dropped", "done", "replay", "moves", "groups", "timeout_seconds", "hold_seconds_left", "signals", "switched_off", "interrupted", "death", "kept_steps", "keep_trouble")
    SEQ_FIELD_NUMBER: _ClassVar[int]
    NEXT_GATE_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVE_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    REPLAY_FIELD_NUMBER: _ClassVar[int]
    MOVES_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    HOLD_SECONDS_LEFT_FIELD_NUMBER: _ClassVar[int]
    SIGNALS_FIELD_NUMBER: _ClassVar[int]
    SWITCHED_OFF_FIELD_NUMBER: _ClassVar[int]
    INTERRUPTED_FIELD_NUMBER: _ClassVar[int]
    DEATH_FIELD_NUMBER: _ClassVar[int]
    KEPT_STEPS_FIELD_NUMBER: _ClassVar[int]
    KEEP_TROUBLE_FIELD_NUMBER: _ClassVar[int]
    seq: int
    next_gate: int
    position: Position
    stop: Stop
    collective: Collective
    idle_seconds: float
    dropped: int
    done: bool
    replay: ReplayRequest
    moves: int
    groups: _containers.RepeatedCompositeFieldContainer[Group]
    timeout_seconds: float
    hold_seconds_left: float
    signals: int
    switched_off: str
    interrupted: bool
    death: Death
    kept_steps: _containers.RepeatedScalarFieldContainer[int]
    keep_trouble: str
    def __init__(self, seq: _Optional[int] = ..., next_gate: _Optional[int] = ..., position: _Optional[_Union[Position, _Mapping]] = ..., stop: _Optional[_Union[Stop, _Mapping]] = ..., collective: _Optional[_Union[Collective, _Mapping]] = ..., idle_seconds: _Optional[float] = ..., dropped: _Optional[int] = ..., done: bool = ..., replay: _Optional[_Union[ReplayRequest, _Mapping]] = ..., moves: _Optional[int] = ..., groups: _Optional[_Iterable[_Union[Group, _Mapping]]] = ..., timeout_seconds: _Optional[float] = ..., hold_seconds_left: _Optional[float] = ..., signals: _Optional[int] = ..., switched_off: _Optional[str] = ..., interrupted: bool = ..., death: _Optional[_Union[Death, _Mapping]] = ..., kept_steps: _Optional[_Iterable[int]] = ..., keep_trouble: _Optional[str] = ...) -> None: ...

class Group(_message.Message):
    __slots__ = ("name", "issued", "completed", "pending", "ranks")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ISSUED_FIELD_NUMBER: _ClassVar[int]
    COMPLETED_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    name: str
    issued: int
    completed: int
    pending: str
    ranks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., issued: _Optional[int] = ..., completed: _Optional[int] = ..., pending: _Optional[str] = ..., ranks: _Optional[_Iterable[int]] = ...) -> None: ...

class Death(_message.Message):
    __slots__ = ("signal", "exit_status", "step", "stack", "collectives")
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    EXIT_STATUS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVES_FIELD_NUMBER: _ClassVar[int]
    signal: str
    exit_status: int
    step: int
    stack: _finding_pb2.RankStack
    collectives: CollectiveLog
    def __init__(self, signal: _Optional[str] = ..., exit_status: _Optional[int] = ..., step: _Optional[int] = ..., stack: _Optional[_Union[_finding_pb2.RankStack, _Mapping]] = ..., collectives: _Optional[_Union[CollectiveLog, _Mapping]] = ...) -> None: ...

class ReportDeathRequest(_message.Message):
    __slots__ = ("incarnation", "death")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    DEATH_FIELD_NUMBER: _ClassVar[int]
    incarnation: str
    death: Death
    def __init__(self, incarnation: _Optional[str] = ..., death: _Optional[_Union[Death, _Mapping]] = ...) -> None: ...

class ReportDeathResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReplayRequest(_message.Message):
    __slots__ = ("number", "step", "micro_batch")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCH_FIELD_NUMBER: _ClassVar[int]
    number: int
    step: int
    micro_batch: int
    def __init__(self, number: _Optional[int] = ..., step: _Optional[int] = ..., micro_batch: _Optional[int] = ...) -> None: ...

class Collective(_message.Message):
    __slots__ = ("name", "count", "inside", "ranks")
    NAME_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    INSIDE_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    name: str
    count: int
    inside: bool
    ranks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., count: _Optional[int] = ..., inside: bool = ..., ranks: _Optional[_Iterable[int]] = ...) -> None: ...

class Stop(_message.Message):
    __slots__ = ("number", "place", "reason", "detail", "op", "location", "breakpoint", "finding", "filters", "updating", "loss", "goal", "batch")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    LOCATION_FIELD_NUMBER: _ClassVar[int]
    BREAKPOINT_FIELD_NUMBER: _ClassVar[int]
    FINDING_FIELD_NUMBER: _ClassVar[int]
    FILTERS_FIELD_NUMBER: _ClassVar[int]
    UPDATING_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    GOAL_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    number: int
    place: Place
    reason: Reason
    detail: str
    op: str
    location: _finding_pb2.Location
    breakpoint: int
    finding: int
    filters: _containers.RepeatedScalarFieldContainer[str]
    updating: bool
    loss: float
    goal: int
    batch: _history_pb2.Batch
    def __init__(self, number: _Optional[int] = ..., place: _Optional[_Union[Place, str]] = ..., reason: _Optional[_Union[Reason, str]] = ..., detail: _Optional[str] = ..., op: _Optional[str] = ..., location: _Optional[_Union[_finding_pb2.Location, _Mapping]] = ..., breakpoint: _Optional[int] = ..., finding: _Optional[int] = ..., filters: _Optional[_Iterable[str]] = ..., updating: bool = ..., loss: _Optional[float] = ..., goal: _Optional[int] = ..., batch: _Optional[_Union[_history_pb2.Batch, _Mapping]] = ...) -> None: ...

class Summary(_message.Message):
    __slots__ = ("steps", "seconds", "load_seconds", "losses", "watched", "samples", "nan_steps", "curves", "batches", "layers", "collectives")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOAD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOSSES_FIELD_NUMBER: _ClassVar[int]
    WATCHED_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    NAN_STEPS_FIELD_NUMBER: _ClassVar[int]
    CURVES_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVES_FIELD_NUMBER: _ClassVar[int]
    steps: _containers.RepeatedScalarFieldContainer[int]
    seconds: _containers.RepeatedScalarFieldContainer[float]
    load_seconds: _containers.RepeatedScalarFieldContainer[float]
    losses: _containers.RepeatedScalarFieldContainer[float]
    watched: _containers.RepeatedCompositeFieldContainer[Watched]
    samples: _containers.RepeatedCompositeFieldContainer[Sample]
    nan_steps: _containers.RepeatedScalarFieldContainer[int]
    curves: _containers.RepeatedCompositeFieldContainer[_history_pb2.Curve]
    batches: _containers.RepeatedCompositeFieldContainer[_history_pb2.Batch]
    layers: _containers.RepeatedCompositeFieldContainer[_history_pb2.LayerSample]
    collectives: CollectiveLog
    def __init__(self, steps: _Optional[_Iterable[int]] = ..., seconds: _Optional[_Iterable[float]] = ..., load_seconds: _Optional[_Iterable[float]] = ..., losses: _Optional[_Iterable[float]] = ..., watched: _Optional[_Iterable[_Union[Watched, _Mapping]]] = ..., samples: _Optional[_Iterable[_Union[Sample, _Mapping]]] = ..., nan_steps: _Optional[_Iterable[int]] = ..., curves: _Optional[_Iterable[_Union[_history_pb2.Curve, _Mapping]]] = ..., batches: _Optional[_Iterable[_Union[_history_pb2.Batch, _Mapping]]] = ..., layers: _Optional[_Iterable[_Union[_history_pb2.LayerSample, _Mapping]]] = ..., collectives: _Optional[_Union[CollectiveLog, _Mapping]] = ...) -> None: ...

class Watched(_message.Message):
    __slots__ = ("step", "stats")
    STEP_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    step: int
    stats: _tensor_pb2.TensorStats
    def __init__(self, step: _Optional[int] = ..., stats: _Optional[_Union[_tensor_pb2.TensorStats, _Mapping]] = ...) -> None: ...

class Sample(_message.Message):
    __slots__ = ("step", "replica_group", "weights", "batch", "sharded")
    class WeightsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    STEP_FIELD_NUMBER: _ClassVar[int]
    REPLICA_GROUP_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    SHARDED_FIELD_NUMBER: _ClassVar[int]
    step: int
    replica_group: str
    weights: _containers.ScalarMap[str, int]
    batch: int
    sharded: bool
    def __init__(self, step: _Optional[int] = ..., replica_group: _Optional[str] = ..., weights: _Optional[_Mapping[str, int]] = ..., batch: _Optional[int] = ..., sharded: bool = ...) -> None: ...

class UploadRequest(_message.Message):
    __slots__ = ("incarnation", "query_id", "answer", "chunk")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    QUERY_ID_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    incarnation: str
    query_id: int
    answer: bytes
    chunk: _tensor_pb2.TensorChunk
    def __init__(self, incarnation: _Optional[str] = ..., query_id: _Optional[int] = ..., answer: _Optional[bytes] = ..., chunk: _Optional[_Union[_tensor_pb2.TensorChunk, _Mapping]] = ...) -> None: ...

class UploadResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CollectiveLog(_message.Message):
    __slots__ = ("runs", "calls")
    RUNS_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    runs: _containers.RepeatedCompositeFieldContainer[CollectiveRun]
    calls: _containers.RepeatedCompositeFieldContainer[CollectiveCall]
    def __init__(self, runs: _Optional[_Iterable[_Union[CollectiveRun, _Mapping]]] = ..., calls: _Optional[_Iterable[_Union[CollectiveCall, _Mapping]]] = ...) -> None: ...

class CollectiveRun(_message.Message):
    __slots__ = ("group", "first", "unseen", "step", "calls")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    UNSEEN_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    group: int
    first: int
    unseen: int
    step: int
    calls: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, group: _Optional[int] = ..., first: _Optional[int] = ..., unseen: _Optional[int] = ..., step: _Optional[int] = ..., calls: _Optional[_Iterable[int]] = ...) -> None: ...

class CollectiveCall(_message.Message):
    __slots__ = ("id", "kind", "payload", "layer", "frames", "own_reduction", "branches")
    ID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    OWN_REDUCTION_FIELD_NUMBER: _ClassVar[int]
    BRANCHES_FIELD_NUMBER: _ClassVar[int]
    id: int
    kind: str
    payload: str
    layer: str
    frames: _containers.RepeatedCompositeFieldContainer[_finding_pb2.Location]
    own_reduction: bool
    branches: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, id: _Optional[int] = ..., kind: _Optional[str] = ..., payload: _Optional[str] = ..., layer: _Optional[str] = ..., frames: _Optional[_Iterable[_Union[_finding_pb2.Location, _Mapping]]] = ..., own_reduction: bool = ..., branches: _Optional[_Iterable[str]] = ...) -> None: ...
