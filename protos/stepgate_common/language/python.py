"""The part of Python that `p` and a line's condition read, which runs none of the script's code."""

import ast
import re
from typing import NamedTuple

from stepgate_common.errors import ExpressionError, quoted

MAX_LENGTH = 1000
MAX_NESTING = 40
FUNCTIONS = ("abs", "isinf", "isnan", "len", "type")
METHODS = ("abs", "all", "any", "isinf", "isnan", "item", "keys", "max", "mean", "min", "sum")
_SYNTAX = (
    ast.Attribute, ast.BinOp, ast.BoolOp, ast.Call, ast.Compare, ast.Constant, ast.List, ast.Name,
    ast.Slice, ast.Subscript, ast.Tuple, ast.UnaryOp, ast.Load, ast.boolop, ast.cmpop, ast.Not,
    ast.USub, ast.UAdd, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow,
)  # fmt: skip
_TENSOR = re.compile(r"\$(\d{1,4})(\*?):(.+)", re.DOTALL)


def parse_python(text: str) -> ast.expr:
    """Read an expression, or raise ExpressionError."""
    if len(text) > MAX_LENGTH:
        raise ExpressionError(f"An expression may have {MAX_LENGTH:,} characters. Shorten it.")
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        reason = getattr(error, "msg", "it nests too deep")
        raise ExpressionError(f"{quoted(text)} is no Python expression: {reason}.") from None
    _check(tree, text, MAX_NESTING)
    return tree


def _check(node: ast.AST, text: str, depth: int) -> None:
    if not depth:
        raise ExpressionError(f"{quoted(text)} nests more than {MAX_NESTING} deep. Simplify it.")
    if isinstance(node, ast.Call) and not _is_built_in(node):
        raise ExpressionError(
            f"{quoted(text)} calls {ast.unparse(node.func)}, and only `py` runs the script's code. "
            f"Here you can call {', '.join(FUNCTIONS)}; and, bare, .{'(), .'.join(METHODS)}()."
        )
    if not isinstance(node, _SYNTAX):
        raise ExpressionError(
            f"{quoted(text)} is more than names, attributes, items, arithmetic and comparisons. "
            "`py` runs any Python."
        )
    for child in ast.iter_child_nodes(node):
        _check(child, text, depth - 1)


def _is_built_in(call: ast.Call) -> bool:
    if isinstance(call.func, ast.Name):
        return call.func.id in FUNCTIONS and len(call.args) == 1 and not call.keywords
    is_method = isinstance(call.func, ast.Attribute) and call.func.attr in METHODS
    return is_method and not call.args and not call.keywords


class ScriptTensor(NamedTuple):
    """A tensor that an expression finds in a frame. Queries can name it by its text."""

    frame: int
    libraries: bool
    expression: str

    def __str__(self) -> str:
        return f"${self.frame}{'*' * self.libraries}:{self.expression}"

    @classmethod
    def named(cls, name: str) -> "ScriptTensor | None":
        found = _TENSOR.fullmatch(name)
        return cls(int(found[1]), bool(found[2]), found[3]) if found else None
