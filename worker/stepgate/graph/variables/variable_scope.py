"""Variable scopes, and variables shared by name."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from stepgate.graph.base import dtypes
from stepgate.graph.base.dtypes import as_dtype
from stepgate.graph.base.namespace import unsupported
from stepgate.graph.base.shapes import TensorShape
from stepgate.graph.framework.default_graph import (
    GraphKeys,
    add_to_collection,
    get_collection,
    get_default_graph,
    graph_of,
    init_scope,
    name_scope,
)
from stepgate.graph.ops import initializers
from stepgate.graph.variables.variables import Variable


class _Reuse(enum.Enum):
    AUTO_REUSE = 1


AUTO_REUSE = _Reuse.AUTO_REUSE


@dataclass
class VariableScope:
    """A prefix for `get_variable`, and the defaults that hold under it."""

    name: str = ""
    reuse: Any = False
    initializer: Any = None
    regularizer: Any = None
    constraint: Any = None
    custom_getter: Any = None
    dtype: Any = dtypes.float32
    original_name_scope: str = ""

    def reuse_variables(self) -> None:
        self.reuse = True

    def set_initializer(self, initializer: Any) -> None:
        self.initializer = initializer

    def set_regularizer(self, regularizer: Any) -> None:
        self.regularizer = regularizer

    def get_collection(self, name: str) -> list[Any]:
        return get_collection(name, self.name + "/")

    def trainable_variables(self) -> list[Variable]:
        return self.get_collection(GraphKeys.TRAINABLE_VARIABLES)

    def global_variables(self) -> list[Variable]:
        return self.get_collection(GraphKeys.GLOBAL_VARIABLES)

    def inside(self, name: str) -> str:
        """Return the full name of something in this scope."""
        return f"{self.name}/{name}" if self.name else name


def get_variable_scope() -> VariableScope:
    building = get_default_graph().building
    if building.variable_scope is None:
        building.variable_scope = VariableScope()
    scope: VariableScope = building.variable_scope
    return scope


@contextmanager
def variable_scope(
    name_or_scope: str | VariableScope | None,
    default_name: str | None = None,
    values: Iterable[Any] | None = None,
    initializer: Any = None,
    regularizer: Any = None,
    caching_device: Any = None,
    partitioner: Any = None,
    custom_getter: Any = None,
    reuse: Any = None,
    dtype: Any = None,
    use_resource: bool | None = None,
    constraint: Any = None,
    auxiliary_name_scope: bool = True,
) -> Iterator[VariableScope]:
    """Enter a variable scope, and a name scope of the same name."""
    unsupported("tf.variable_scope", partitioner=partitioner)
    graph = graph_of(values)
    building = graph.building
    with graph.as_default(), ExitStack() as stack:
        outer, opened = get_variable_scope(), building.opened_scopes
        if name_or_scope is None:
            if default_name is None:
                raise TypeError("If default_name is None then name_or_scope is required")
            if reuse is True:
                raise ValueError("reuse=True cannot be used without a name_or_scope")
            label, name_or_scope = default_name, opened.at(outer.name).unused_name(default_name)
        elif isinstance(name_or_scope, VariableScope):
            label = name_or_scope.name.rpartition("/")[2]
        else:
            label = name_or_scope
        if label and auxiliary_name_scope:
            stack.enter_context(name_scope(label))
        if isinstance(name_or_scope, VariableScope):
            scope = replace(name_or_scope)
        else:
            scope = replace(outer, name=outer.inside(name_or_scope))
            scope.original_name_scope = building.scope
        given = {
            "reuse": reuse or None,
            "initializer": initializer,
            "regularizer": regularizer,
            "constraint": constraint,
            "custom_getter": _chained(custom_getter, scope.custom_getter),
            "dtype": dtype,
        }
        scope = replace(scope, **{key: value for key, value in given.items() if value is not None})
        if isinstance(name_or_scope, VariableScope):
            stack.enter_context(opened.at(scope.name).visited())
        elif name_or_scope:
            stack.enter_context(opened.at(scope.name).entered())
        with building.using(variable_scope=scope):
            yield scope


def make_template(name_: str, func_: Callable[..., Any], **kwargs: Any) -> Callable[..., Any]:
    """Return `func_`, made to create its variables at its first call and reuse them after."""
    made: list[VariableScope] = []

    def template(*args: Any, **more: Any) -> Any:
        entered = variable_scope(made[0], reuse=True) if made else variable_scope(None, name_)
        with entered as scope:
            result = func_(*args, **kwargs, **more)
        made[:] = [scope]
        return result

    return template


def _chained(inner: Any, outer: Any) -> Any:
    if inner is None or outer is None:
        return inner

    def getter(base: Any, *args: Any, **kwargs: Any) -> Any:
        return inner(lambda *a, **k: outer(base, *a, **k), *args, **kwargs)

    return getter


def get_variable(
    name: str,
    shape: Any = None,
    dtype: Any = None,
    initializer: Any = None,
    regularizer: Any = None,
    trainable: bool | None = None,
    collections: Iterable[str] | None = None,
    caching_device: Any = None,
    partitioner: Any = None,
    validate_shape: bool = True,
    use_resource: bool | None = None,
    custom_getter: Any = None,
    constraint: Any = None,
) -> Any:
    """Create the variable with this name in the current scope, or return it under reuse."""
    unsupported("tf.get_variable", partitioner=partitioner)
    scope = get_variable_scope()
    from_value = initializer is not None and not callable(initializer)
    arguments = {
        "name": scope.inside(name),
        "shape": shape,
        "dtype": scope.dtype if dtype is None and not from_value else dtype,
        "initializer": scope.initializer if initializer is None else initializer,
        "regularizer": regularizer or scope.regularizer,
        "reuse": scope.reuse,
        "trainable": trainable,
        "collections": collections,
        "validate_shape": validate_shape,
        "constraint": constraint or scope.constraint,
    }
    getter = custom_getter or scope.custom_getter
    return _find_or_create(**arguments) if getter is None else getter(_find_or_create, **arguments)


def get_local_variable(name: str, *args: Any, **kwargs: Any) -> Any:
    """As `get_variable`, for state that is neither trained nor saved."""
    collections = [*(kwargs.pop("collections", None) or ()), GraphKeys.LOCAL_VARIABLES]
    return get_variable(name, *args, **{**kwargs, "trainable": False, "collections": collections})


def _find_or_create(
    name: str,
    shape: Any = None,
    dtype: Any = None,
    initializer: Any = None,
    regularizer: Any = None,
    reuse: Any = None,
    **options: Any,
) -> Variable:
    shared = get_default_graph().shared_variables
    if name in shared:
        return _reused(shared[name], name, TensorShape(shape), dtype, reuse)
    if reuse is True:
        raise ValueError(
            f"Variable {name} does not exist, or was not created with tf.get_variable(). "
            "Did you mean to set reuse=tf.AUTO_REUSE in VarScope?"
        )
    if initializer is None or callable(initializer):
        initializer = _initial_value(name, TensorShape(shape), as_dtype(dtype), initializer)
    elif shape is not None:
        raise ValueError("If initializer is a constant, do not specify shape.")
    with name_scope(None):
        variable = shared[name] = Variable(initializer, name=name, dtype=dtype, **options)
        if regularizer is not None:
            with init_scope(), name_scope(name + "/Regularizer/"):
                loss = regularizer(variable)
            if loss is not None:
                add_to_collection(GraphKeys.REGULARIZATION_LOSSES, loss)
    return variable


def _reused(variable: Variable, name: str, shape: TensorShape, dtype: Any, reuse: Any) -> Variable:
    if not reuse:
        where = "".join(f" It was made at {s.file}:{s.line}." for s in variable.op.stack[-1:])
        raise ValueError(
            f"Variable {name} already exists, disallowed. Did you mean to set reuse=True or "
            f"reuse=tf.AUTO_REUSE in VarScope?{where}"
        )
    if not shape.is_compatible_with(variable.shape):
        raise ValueError(
            f"Trying to share variable {name}, but specified shape {shape} "
            f"and found shape {variable.shape}."
        )
    if dtype is not None and as_dtype(dtype) is not variable.dtype:
        raise ValueError(
            f"Trying to share variable {name}, but specified dtype {as_dtype(dtype).name} "
            f"and found dtype {variable.dtype.name}."
        )
    return variable


def _initial_value(
    name: str, shape: TensorShape, dtype: dtypes.DType, initializer: Any
) -> Callable[[], Any]:
    if initializer is None:
        if dtype is dtypes.string:
            raise ValueError(f"An initializer for variable {name} of type string is required.")
        floating = dtype.is_floating
        initializer = (
            initializers.glorot_uniform_initializer if floating else initializers.zeros_initializer
        )
    if isinstance(initializer, type):
        initializer = initializer()
    if shape.is_fully_defined():
        return lambda: initializer(shape.as_list(), dtype=dtype)
    if getattr(getattr(initializer, "__code__", None), "co_argcount", 1) == 0:
        return initializer  # type: ignore[no-any-return]
    raise ValueError(f"Shape of a new variable ({name}) must be fully defined, but was {shape}.")
