"""Compute an expression of `language.python` in one of the script's frames."""

import ast
import math
import operator
from collections.abc import Callable
from enum import Enum
from types import FrameType
from typing import Any

import numpy as np

from stepgate.agent.script import objects
from stepgate.agent.script.libraries import MAX_ELEMENTS, Form, library_of
from stepgate.agent.script.objects import MISSING, is_a, is_plain, type_name
from stepgate.agent.threads import variables_in
from stepgate_common.errors import ExpressionError, NoValueError, StepgateError
from stepgate_common.language.patterns import near_names

MAX_OPERAND = 2**24
"""The most elements of a tensor that is computed with."""
MAX_COMPARED = 10_000
"""The most items of a list that is compared or searched."""
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: np.float_power,
    ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Eq: operator.eq, ast.NotEq: operator.ne,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
_CONSTANTS = {"nan": math.nan, "inf": math.inf}


class UndefinedError(ExpressionError):
    """The expression is not about this frame's values. It may name an op's tensor."""


class Readable(Enum):
    """Which tensors' values may be read. A device may never answer a thread that is not held."""

    NONE = "the rank is running. `pause` it"
    HOST = "it is on a device, which is read only for a held rank"
    ALL = ""

    def check(self, tensor: Any) -> None:
        library = library_of(tensor)
        if self is not Readable.ALL and not (
            self is Readable.HOST and library and library.on_host(tensor)
        ):
            raise NoValueError(self.value)


class FrameReader:
    def __init__(self, frame: FrameType, readable: Readable) -> None:
        self._frame, self._tensors = frame, readable

    def value(self, node: ast.expr) -> Any:
        """Raises ExpressionError."""
        try:
            with np.errstate(all="ignore"):
                return self._value(node)
        except NoValueError as error:
            raise ExpressionError(
                f"Cannot read a tensor in {ast.unparse(node)}: {error}."
            ) from None
        except StepgateError:
            raise
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0][:200].rstrip(".")
            raise ExpressionError(f"In {ast.unparse(node)}: {reason}.") from None

    def holds(self, node: ast.expr) -> bool:
        return not self.value(ast.UnaryOp(ast.Not(), node))

    def _value(self, node: ast.expr | None) -> Any:
        match node:
            case ast.Constant():
                return node.value
            case ast.Name():
                return self._variable(node.id)
            case ast.Attribute():
                return self._attribute(self._value(node.value), node.attr, ast.unparse(node.value))
            case ast.Subscript():
                return self._item(self._value(node.value), node)
            case ast.Slice():
                ends = (node.lower, node.upper, node.step)
                return slice(*(each and operator.index(self._operand(each)) for each in ends))
            case ast.Tuple() | ast.List():
                return (tuple if isinstance(node, ast.Tuple) else list)(map(self._value, node.elts))
            case ast.BoolOp():
                decides = isinstance(node.op, ast.Or)
                for part in node.values[:-1]:
                    if self._truth(found := self._value(part)) == decides:
                        return found
                return self._value(node.values[-1])
            case ast.UnaryOp(op=ast.Not()):
                return not self._truth(self._value(node.operand))
            case ast.UnaryOp():
                return _computed(node.op, self._operand(node.operand))
            case ast.BinOp():
                return _computed(node.op, self._operand(node.left), self._operand(node.right))
            case ast.Compare():
                sides = [self._value(each) for each in (node.left, *node.comparators)]
                found = list(map(self._compared, node.ops, sides, sides[1:]))
                return all(found) if found[1:] else found[0]
            case ast.Call(func=ast.Name(id=name), args=[argument]):
                return self._call(name, argument)
            case ast.Call(func=ast.Attribute(attr=name, value=argument)):
                return self._call(name, argument)
        raise ExpressionError("Only `py` runs that.")

    def _variable(self, name: str) -> Any:
        spaces = (variables_in(self._frame), self._frame.f_globals, _CONSTANTS)
        for space in spaces:
            if name in space:
                return space[name]
        near = near_names(name, [each for space in spaces for each in space], 1)
        hint = (
            f"Did you mean {near[0]}?" if near else "`locals` lists its variables; `up` goes out."
        )
        raise UndefinedError(f"{name} is not defined in {self._frame.f_code.co_name}. {hint}")

    def _attribute(self, value: Any, name: str, label: str) -> Any:
        library = library_of(value)
        if library is not None and name in library.attributes:
            return library.attribute(value, name)
        return objects.attribute(value, name, label)

    def _item(self, value: Any, node: ast.Subscript) -> Any:
        key, label = self._value(node.slice), ast.unparse(node.value)
        if (library := library_of(value)) is None:
            is_number = is_a(key, np.integer) or (library_of(key) and not is_a(value, dict))
            return objects.item(
                value, operator.index(self._plain(key)) if is_number else key, label
            )
        if library.graph_name(value):
            raise UndefinedError(
                f"{label} is symbolic. Slice {library.graph_name(value)} with `pt`."
            )
        self._tensors.check(value)
        parts = key if type(key) is tuple else (key,)
        kept = [part if part is ... or type(part) is slice else self._plain(part) for part in parts]
        if _most_gathered(library.form(value), kept) > MAX_ELEMENTS:
            raise NoValueError(f"that index could copy over {MAX_ELEMENTS:,} elements")
        return library.item(value, tuple(kept))

    def _operand(self, node: ast.expr) -> Any:
        return self._plain(self._value(node))

    def _plain(self, value: Any, depth: int = 4) -> Any:
        """Return the same value, in a type whose operators are Python's or numpy's."""
        if is_plain(value):
            return value
        if (library := library_of(value)) is not None:
            self._tensors.check(value)
            if library.form(value).size > MAX_OPERAND:
                raise NoValueError(f"it has over {MAX_OPERAND:,} elements. Slice it, or use `eval`")
            if not (values := library.values(value)).dtype.hasobject:
                return values
        elif is_a(value, np.generic):
            return np.generic.item(value)
        for base, exact in ((int, int.__int__), (float, float.__float__), (str, str.__str__)):
            if is_a(value, base):
                return exact(value)
        base = objects.base_of(held := objects.unwrapped(value))
        if depth and base in (list, tuple) and base.__len__(held) <= MAX_COMPARED:
            items = objects.entries(held, MAX_COMPARED)
            return base(self._plain(each, depth - 1) for _, each in items)
        raise ExpressionError(f"Computing with a {type_name(value)} may run its code. Use `py`.")

    def _truth(self, value: Any) -> bool:
        if (base := objects.base_of(held := objects.unwrapped(value))) is not None:
            return bool(base.__len__(held))
        return bool(self._plain(value))

    def _compared(self, test: ast.cmpop, left: Any, right: Any) -> Any:
        if isinstance(test, ast.In | ast.NotIn):
            if is_a(held := objects.unwrapped(right), dict):
                found = objects.lookup(held, left) is not MISSING
            else:
                listed = list(held) if type(held) in (set, frozenset) else held
                found = self._plain(left) in self._plain(listed)
            return found == isinstance(test, ast.In)
        unique = any(map(_is_unique, (left, right))) and isinstance(test, ast.Eq | ast.NotEq)
        if unique or isinstance(test, ast.Is | ast.IsNot):
            return (left is right) == isinstance(test, ast.Is | ast.Eq)
        left, right = self._plain(left), self._plain(right)
        _check_size(left, right)
        return _OPERATORS[type(test)](left, right)

    def _call(self, name: str, argument: ast.expr) -> Any:
        value = self._value(argument)
        held, library = objects.unwrapped(value), library_of(value)
        if name == "type":
            return type(value)
        if name == "keys" and is_a(held, dict):
            return [key for key, _ in objects.entries(held, objects.MAX_SCANNED)]
        if name == "len":
            if library is not None:
                return library.form(value).shape[0]
            base = objects.base_of(held)
            return base.__len__(held) if base else len(self._plain(value))
        if name == "keys":
            raise ExpressionError(f"{ast.unparse(argument)} is no dict. `py` calls its methods.")
        array = np.asarray(self._plain(value))
        return array.item() if name == "item" else getattr(np, name)(array)


def _is_unique(value: Any) -> bool:
    """Whether it equals nothing but itself."""
    is_name = is_a(value, Enum) and not is_a(value, int, str, float)
    return (
        value is None
        or is_name
        or is_a(value, type)
        or type_name(value, whole=True) == "torch.dtype"
    )


def _computed(operation: ast.AST, *operands: Any) -> Any:
    if not all(is_a(each, int, float, complex, np.ndarray) for each in operands):
        raise ExpressionError("Arithmetic here is on numbers and tensors. `py` runs any Python.")
    _check_size(*operands)
    return _OPERATORS[type(operation)](*operands)


def _check_size(*operands: Any) -> None:
    shape = np.broadcast_shapes(*(each.shape for each in operands if is_a(each, np.ndarray)))
    if math.prod(shape) > MAX_OPERAND:
        raise ExpressionError(f"The result would have over {MAX_OPERAND:,} elements.")


def _most_gathered(form: Form, key: list[Any]) -> int:
    """Return a bound on what lists of indices copy. A slice or a mask never makes a tensor grow."""
    lists = [np.asarray(part) for part in key if is_a(part, list, tuple, np.ndarray)]
    if not (shapes := [each.shape for each in lists if each.dtype != bool]):
        return 0
    others = sorted(length or 0 for length in form.shape)[len(shapes) :]
    return math.prod(np.broadcast_shapes(*shapes)) * math.prod(others)
