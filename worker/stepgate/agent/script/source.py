"""What the script's source says of a line: whether it has code, and what kind."""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from stepgate.agent.script import objects
from stepgate.agent.script.expressions import FrameReader, Readable
from stepgate.agent.script.frames import ScriptFrame
from stepgate.agent.script.libraries import LIBRARIES
from stepgate.agent.usercode import is_user_file, source_lines
from stepgate_common.errors import StepgateError
from stepgate_common.inspection.nodes import same_file
from stepgate_protos.v1.finding_pb2 import Location
from stepgate_protos.v1.inspect_pb2 import LineAnswer

MAX_FILES, NEAR_LINES = 8, 3
_MAKES_NO_OP = frozenset(
    "backward bool dim eval float format int isinstance item len numel print size str tolist train "  # noqa: SIM905
    "zero_grad".split()
)


def check_line(wanted: Location, stack: list[ScriptFrame]) -> LineAnswer:
    """Only files that the process has loaded are read, and no text is sent."""
    modules = list(sys.modules.values())
    paths = [objects.fields(each).get("__file__") for each in modules]
    paths += [each.location.file for each in stack]
    files = {path for path in paths if type(path) is str and same_file(path, wanted.file)}
    own = sorted(filter(is_user_file, files))
    answer = LineAnswer(files=(own or sorted(files))[:MAX_FILES], in_library=not own)
    lines = {line for file in answer.files for line in _lines_with_code(file)}
    near = sorted(lines, key=lambda line: abs(line - wanted.line))[:NEAR_LINES]
    answer.lines.extend([wanted.line] if wanted.line in lines else sorted(near))
    answer.is_over = bool(answer.files) and all(
        _is_over(f, wanted.line, stack) for f in answer.files
    )
    return answer


def _is_over(file: str, line: int, stack: list[ScriptFrame]) -> bool:
    body = tree.body if (tree := _tree(file)) else []
    top = next((each for each in body if each.lineno <= line <= (each.end_lineno or 0)), None)
    later = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.GeneratorExp)
    if top is None or any(isinstance(node, later) for node in ast.walk(top)):
        return False
    running = [each.line for each in stack if each.location[::2] == (file, "<module>")]
    is_imported = file != getattr(sys.modules.get("__main__"), "__file__", None)
    return all(at > (top.end_lineno or 0) for at in running) and bool(running or is_imported)


def _lines_with_code(file: str) -> Iterator[int]:
    if (tree := _tree(file)) is None:
        return
    pending = [compile(tree, file, "exec", dont_inherit=True)]
    while pending:
        code = pending.pop()
        pending += [each for each in code.co_consts if isinstance(each, CodeType)]
        yield from (line for _, _, line in code.co_lines() if line)


@lru_cache(maxsize=16)
def _tree(file: str) -> ast.Module | None:
    with suppress(SyntaxError, ValueError, RecursionError):
        return ast.parse("\n".join(source_lines(file)))
    return None


@lru_cache(maxsize=16)
def _statements(file: str) -> dict[int, ast.stmt]:
    """Give each line the innermost statement that it lies in."""
    found = {}
    for node in ast.walk(_tree(file) or ast.Pass()):
        if isinstance(node, ast.stmt) and hasattr(node, "lineno"):
            found.update(dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1), node))
    return found


def in_one_statement(file: str, line: int, other: int) -> bool:
    """Python reports a statement of several lines again after each of them."""
    statement = (statements := _statements(file)).get(line)
    loops = isinstance(statement, ast.For | ast.While) and line == other
    return statement is not None and statement is statements.get(other) and not loops


def may_make_ops(frame: FrameType) -> bool:
    """Guess, before a line has ever run, from what its calls and operators are given."""
    statement = _statements(frame.f_code.co_filename).get(frame.f_lineno)
    parts = list(ast.iter_child_nodes(statement or ast.Pass()))
    if isinstance(statement, ast.FunctionDef | ast.ClassDef | ast.With):
        return False
    nodes = [node for part in parts if isinstance(part, ast.expr) for node in ast.walk(part)]
    operands = [each for node in nodes for each in _operands(node)]
    operands += parts * isinstance(statement, ast.AugAssign)
    values = (_value(frame, each) for each in operands)
    return any(library.computes(value) for value in values for library in LIBRARIES)


def _operands(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, ast.Call):
        if getattr(node.func, "attr", getattr(node.func, "id", "")) in _MAKES_NO_OP:
            return []
        owner = [node.func.value] if isinstance(node.func, ast.Attribute) else []
        return [node.func, *owner, *node.args, *(each.value for each in node.keywords)]
    return [node.left, node.right] if isinstance(node, ast.BinOp) else []


def _value(frame: FrameType, node: ast.AST) -> Any:
    with suppress(StepgateError):
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            return FrameReader(frame, Readable.NONE).value(node)
    return None
