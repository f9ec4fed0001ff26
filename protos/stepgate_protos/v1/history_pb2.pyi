from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Curve(_message.Message):
    __slots__ = ("name", "statistic", "steps", "values", "thinned_before", "stretch")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATISTIC_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    THINNED_BEFORE_FIELD_NUMBER: _ClassVar[int]
    STRETCH_FIELD_NUMBER: _ClassVar[int]
    name: str
    statistic: str
    steps: _containers.RepeatedScalarFieldContainer[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    thinned_before: int
    stretch: int
    def __init__(self, name: _Optional[str] = ..., statistic: _Optional[str] = ..., steps: _Optional[_Iterable[int]] = ..., values: _Optional[_Iterable[float]] = ..., thinned_before: _Optional[int] = ..., stretch: _Optional[int] = ...) -> None: ...

class Rows(_message.Message):
    __slots__ = ("indices", "names", "omitted")
    INDICES_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    OMITTED_FIELD_NUMBER: _ClassVar[int]
    indices: _containers.RepeatedScalarFieldContainer[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    omitted: int
    def __init__(self, indices: _Optional[_Iterable[int]] = ..., names: _Optional[_Iterable[str]] = ..., omitted: _Optional[int] = ...) -> None: ...

class MicroBatch(_message.Message):
    __slots__ = ("rows", "loss", "shares")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    rows: Rows
    loss: float
    shares: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, rows: _Optional[_Union[Rows, _Mapping]] = ..., loss: _Optional[float] = ..., shares: _Optional[_Iterable[float]] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("step", "micro_batches")
    STEP_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCHES_FIELD_NUMBER: _ClassVar[int]
    step: int
    micro_batches: _containers.RepeatedCompositeFieldContainer[MicroBatch]
    def __init__(self, step: _Optional[int] = ..., micro_batches: _Optional[_Iterable[_Union[MicroBatch, _Mapping]]] = ...) -> None: ...

class LayerFigure(_message.Message):
    __slots__ = ("name", "values")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    name: str
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, name: _Optional[str] = ..., values: _Optional[_Iterable[float]] = ...) -> None: ...

class LayerSample(_message.Message):
    __slots__ = ("step", "names", "figures", "sharded", "optimizers")
    STEP_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    FIGURES_FIELD_NUMBER: _ClassVar[int]
    SHARDED_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZERS_FIELD_NUMBER: _ClassVar[int]
    step: int
    names: _containers.RepeatedScalarFieldContainer[str]
    figures: _containers.RepeatedCompositeFieldContainer[LayerFigure]
    sharded: bool
    optimizers: OptimizerSettings
    def __init__(self, step: _Optional[int] = ..., names: _Optional[_Iterable[str]] = ..., figures: _Optional[_Iterable[_Union[LayerFigure, _Mapping]]] = ..., sharded: bool = ..., optimizers: _Optional[_Union[OptimizerSettings, _Mapping]] = ...) -> None: ...

class OptimizerSettings(_message.Message):
    __slots__ = ("groups", "clipping")
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    CLIPPING_FIELD_NUMBER: _ClassVar[int]
    groups: _containers.RepeatedCompositeFieldContainer[WeightGroup]
    clipping: str
    def __init__(self, groups: _Optional[_Iterable[_Union[WeightGroup, _Mapping]]] = ..., clipping: _Optional[str] = ...) -> None: ...

class WeightGroup(_message.Message):
    __slots__ = ("optimizer", "weights", "first", "rate_name", "rate", "settings")
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    RATE_NAME_FIELD_NUMBER: _ClassVar[int]
    RATE_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    optimizer: str
    weights: int
    first: str
    rate_name: str
    rate: float
    settings: _containers.ScalarMap[str, str]
    def __init__(self, optimizer: _Optional[str] = ..., weights: _Optional[int] = ..., first: _Optional[str] = ..., rate_name: _Optional[str] = ..., rate: _Optional[float] = ..., settings: _Optional[_Mapping[str, str]] = ...) -> None: ...

class LayerChange(_message.Message):
    __slots__ = ("name", "figure", "value", "usual")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FIGURE_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    USUAL_FIELD_NUMBER: _ClassVar[int]
    name: str
    figure: str
    value: float
    usual: float
    def __init__(self, name: _Optional[str] = ..., figure: _Optional[str] = ..., value: _Optional[float] = ..., usual: _Optional[float] = ...) -> None: ...
