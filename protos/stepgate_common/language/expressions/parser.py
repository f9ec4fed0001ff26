"""Turns an expression into the steps of a stack machine, with Python's order of operations."""

import inspect
import math
import re
from typing import NamedTuple

from stepgate_common.errors import ExpressionError, quoted
from stepgate_common.language.expressions.functions import (
    FUNCTIONS,
    Function,
    make_list,
    make_slice,
    subscript,
)
from stepgate_common.language.lexer import Tokens
from stepgate_common.language.patterns import near_names


class Constant(NamedTuple):
    """Push a value."""

    value: object


class Read(NamedTuple):
    """Push a tensor."""

    name: str


class FunctionCall(NamedTuple):
    """Replace the top `arguments` values by the result. The last of them go by `keywords`."""

    name: str
    function: Function
    arguments: int
    keywords: tuple[str, ...] = ()


Step = Constant | Read | FunctionCall

_ADVICE = "Put a tensor's name in backticks, as in np.sum(`dense/kernel:0`[0])."
_NO_ATTRIBUTES = (
    "There are no attributes: write shape(x), sum(x) or transpose(x). "
    "A tensor's name that holds a dot goes in backticks."
)
_NUMPY_PREFIX = re.compile(r"^(?:np|numpy)\.(?:linalg\.(?=norm$))?")
_CONSTANTS = {"nan": math.nan, "inf": math.inf, "true": True, "false": False}
# Only after `np.`, since a tensor may well be called `pi` or `e`.
_NUMPY_CONSTANTS = {"pi": math.pi, "e": math.e}

_COMPARISON, _UNARY, _POWER = 1, 7, 8
_BINARY = {
    "==": (_COMPARISON, "equal"),
    "!=": (_COMPARISON, "not_equal"),
    "<": (_COMPARISON, "less"),
    "<=": (_COMPARISON, "less_equal"),
    ">": (_COMPARISON, "greater"),
    ">=": (_COMPARISON, "greater_equal"),
    "|": (2, "bitwise_or"),
    "^": (3, "bitwise_xor"),
    "&": (4, "bitwise_and"),
    "+": (5, "add"),
    "-": (5, "subtract"),
    "*": (6, "multiply"),
    "/": (6, "divide"),
    "//": (6, "floor_divide"),
    "%": (6, "mod"),
    "@": (6, "matmul"),
    "**": (_POWER, "power"),
}
_PREFIX = {"-": "negative", "+": "positive", "~": "invert"}


def parse(text: str) -> list[Step]:
    """Return the steps that leave the expression's value on the stack."""
    return _Parser(text).parse()


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = Tokens(text, _ADVICE)
        self._steps: list[Step] = []

    def parse(self) -> list[Step]:
        self._expression()
        if self._tokens.peek().kind != "end":
            raise self._unexpected("an operator")
        return self._steps

    def _unexpected(self, wanted: str) -> ExpressionError:
        advice = {
            ".": _NO_ATTRIBUTES,
            "and": "Write (a) & (b).",
            "or": "Write (a) | (b).",
            "=": "To compare, write ==.",
            "`": "A backtick is not closed.",
        }
        return self._tokens.unexpected(wanted, advice.get(self._tokens.peek().text, ""))

    def _expression(self, floor: int = _COMPARISON) -> None:
        """Parse operands joined by operators that bind at least as tightly as `floor`."""
        tokens = self._tokens
        with tokens.nested():
            self._operand()
            compared = False
            while (symbol := tokens.peek().text) in _BINARY and _BINARY[symbol][0] >= floor:
                level, name = _BINARY[tokens.take().text]
                if compared:
                    raise tokens.error("comparisons cannot be chained", "Write (a < x) & (x < b).")
                compared = level == _COMPARISON
                self._expression(_POWER if level == _POWER else level + 1)
                self._steps.append(FunctionCall(symbol, FUNCTIONS[name], 2))

    def _operand(self) -> None:
        if (symbol := self._tokens.peek().text) in _PREFIX:
            self._tokens.take()
            self._expression(_UNARY)
            self._steps.append(FunctionCall(symbol, FUNCTIONS[_PREFIX[symbol]], 1))
            return
        self._atom()
        while self._tokens.accept("["):
            self._key()
            count = 1
            while self._more("]"):
                self._key()
                count += 1
            self._steps.append(FunctionCall("the index", subscript, 1 + count))

    def _atom(self) -> None:
        tokens = self._tokens
        kind, text, _ = tokens.peek()
        if tokens.accept("[", "("):
            self._group("]" if text == "[" else ")")
        elif kind == "word":
            self._word(tokens.take().text)
        elif kind == "number":
            number = float(tokens.take().text)
            whole = text.replace("_", "").isdigit() and number < 2**63
            self._steps.append(Constant(int(text) if whole else number))
        elif kind == "tensor" and text[1:-1].strip():
            self._steps.append(Read(tokens.take().text[1:-1].strip()))
        else:
            raise self._unexpected("a tensor, a number or a function")

    def _more(self, closer: str) -> bool:
        """After an item, move past a comma or the closer, and say whether another item follows."""
        comma = self._tokens.accept(",")
        if self._tokens.accept(closer):
            return False
        if not comma:
            raise self._unexpected(repr(closer))
        return True

    def _group(self, closer: str) -> None:
        count = 0
        more = not self._tokens.accept(closer)
        while more:
            self._expression()
            count += 1
            if count == 1 and closer == ")" and self._tokens.accept(")"):
                return
            more = self._more(closer)
        self._steps.append(FunctionCall("the list", make_list, count))

    def _word(self, word: str) -> None:
        name = _NUMPY_PREFIX.sub("", word)
        if self._tokens.accept("("):
            self._call(name)
        elif name.lower() in _CONSTANTS:
            self._steps.append(Constant(_CONSTANTS[name.lower()]))
        elif name != word and name in _NUMPY_CONSTANTS:
            self._steps.append(Constant(_NUMPY_CONSTANTS[name]))
        elif name in FUNCTIONS:
            advice = f"Call it, as in {name}(x), or write `{name}` for a tensor of that name."
            raise self._tokens.error(f"{name} is a function", advice)
        elif "." in word:
            raise self._tokens.error(f"{quoted(word)} is unknown", _NO_ATTRIBUTES)
        elif word == "None":
            raise self._tokens.error("None is valid only as an index or a named argument")
        else:
            self._steps.append(Read(word))

    def _optional(self) -> None:
        """Parse an expression, or None."""
        if self._tokens.accept("None", "np.newaxis"):
            self._steps.append(Constant(None))
        else:
            self._expression()

    def _key(self) -> None:
        tokens = self._tokens
        if tokens.accept("..."):
            self._steps.append(Constant(...))
            return
        if tokens.peek().text == ":":
            self._steps.append(Constant(None))
        else:
            self._optional()
        bounds = 1
        while bounds < 3 and tokens.accept(":"):
            bounds += 1
            if tokens.peek().text in (":", ",", "]"):
                self._steps.append(Constant(None))
            else:
                self._optional()
        if bounds > 1:
            self._steps.append(FunctionCall("the slice", make_slice, bounds))

    def _call(self, name: str) -> None:
        tokens = self._tokens
        if name not in FUNCTIONS:
            raise tokens.error(f"{quoted(name)} is not a function here", _instead_of(name))
        positional = 0
        keywords: list[str] = []
        more = not tokens.accept(")")
        while more:
            if tokens.peek().kind == "word" and tokens.peek(1).text == "=":
                keywords.append(tokens.take().text)
                tokens.take()
            elif keywords:
                raise self._unexpected("a named argument")
            else:
                positional += 1
            if keywords or positional > 1:
                self._optional()
            else:
                self._expression()
            more = self._more(")")
        self._check_arguments(name, positional, keywords)
        self._steps.append(
            FunctionCall(name, FUNCTIONS[name], positional + len(keywords), tuple(keywords))
        )

    def _check_arguments(self, name: str, positional: int, keywords: list[str]) -> None:
        signature = inspect.signature(FUNCTIONS[name])
        try:
            if len(set(keywords)) < len(keywords):
                raise TypeError("an argument is given twice")
            signature.bind(*range(1 + positional), **dict.fromkeys(keywords))
        except TypeError as error:
            usage = ", ".join(
                key if parameter.default is parameter.empty else f"{key}=..."
                for key, parameter in list(signature.parameters.items())[1:]
            )
            raise self._tokens.error(f"{name}: {error}", f"Write {name}({usage}).") from None


def _instead_of(name: str) -> str:
    if name.startswith("random"):
        return "Expressions draw no random numbers."
    if "." in name:
        return _NO_ATTRIBUTES
    if near := near_names(name, FUNCTIONS):
        return f"Did you mean {' or '.join(near)}?"
    return "Common numpy functions work, such as sum, mean, abs, where and norm."
