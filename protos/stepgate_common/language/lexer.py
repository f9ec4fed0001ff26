"""The words that expressions and conditions are made of, and errors that point at one."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stepgate_common.errors import ExpressionError, quoted

MAX_TEXT_LENGTH = 4096
MAX_DEPTH = 40

_TOKEN = re.compile(
    r"(?P<number>(?:[0-9]+(?:_[0-9]+)*\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
    r"|(?P<word>[^\W\d]\w*(?:\.\w+)*)"
    r"|(?P<tensor>`[^`]*`)"
    r"|(?P<symbol>\.\.\.|\*\*|//|&&|\|\||[<>=!]=|[^\s\ufeff])"
)


class Token(NamedTuple):
    """One "number", "word", "tensor" (in backticks) or "symbol", or the "end"."""

    kind: str
    text: str
    column: int


class Tokens:
    """A cursor over a text's tokens. `advice` ends any error that has none of its own."""

    def __init__(self, text: str, advice: str) -> None:
        if len(text) > MAX_TEXT_LENGTH:
            raise ExpressionError(
                f"That is {len(text):,} characters long. Use at most {MAX_TEXT_LENGTH:,}."
            )
        self._text = text
        self._advice = advice
        self._tokens = [
            Token(str(found.lastgroup), found[0], found.start() + 1)
            for found in _TOKEN.finditer(text)
        ]
        self._position = 0
        self._depth = 0

    def peek(self, ahead: int = 0) -> Token:
        """Return a token that is still to come."""
        index = self._position + ahead
        return self._tokens[index] if index < len(self._tokens) else Token("end", "", 0)

    def take(self) -> Token:
        """Return the next token and move past it."""
        token = self.peek()
        self._position += 1
        return token

    def accept(self, *texts: str) -> bool:
        """Move past the next token if it is one of these."""
        found = self.peek().text in texts
        self._position += found
        return found

    def expect(self, text: str) -> None:
        """Move past the next token, which must be this one."""
        if not self.accept(text):
            raise self.unexpected(repr(text))

    def unexpected(self, wanted: str, advice: str = "") -> ExpressionError:
        """Return the error for finding the next token in place of what was wanted."""
        token = self.peek()
        found = f"{quoted(token.text)} at column {token.column}" if token.text else "the end"
        return self.error(f"expected {wanted}, but found {found}", advice)

    def error(self, problem: str, advice: str = "") -> ExpressionError:
        """Return an error that quotes the text."""
        return ExpressionError(f"In {quoted(self._text)}: {problem}. {advice or self._advice}")

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Count one level of a parser's recursion."""
        if self._depth >= MAX_DEPTH:
            raise self.error(f"it nests more than {MAX_DEPTH} deep", "Make it simpler.")
        self._depth += 1
        yield
        self._depth -= 1
