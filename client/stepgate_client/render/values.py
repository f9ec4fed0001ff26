"""Single values as text that is safe to show."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

# What a renderer raises on data that lacks the form of its kind. Such data is shown as JSON.
MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)

# Control codes, line separators, marks that reorder text, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def one_line(text: object) -> str:
    """Text with each control code spelled out, as in `\\x1b`."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def lines(text: object) -> list[str]:
    """Text that may have several lines, each made safe."""
    return [one_line(line.expandtabs(4)) for line in re.split(r"\r?\n", str(text))]


def cell(key: str, value: Any) -> str:
    """A value of a table or a record, on one line."""
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.6g}"
        case list() if key == "shape":
            return f"[{', '.join('?' if n in (None, -1) else cell('', n) for n in value)}]"
        case list():
            return ", ".join(cell("", item) for item in value) or "-"
        case dict():
            return ", ".join(f"{one_line(k)}: {cell(k, v)}" for k, v in value.items()) or "-"
    return one_line(value)


def heading(key: str) -> str:
    return one_line(key).replace("_", " ")


def shown_keys(columns: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys to show: those that the server chose, else all."""
    return list(columns or dict.fromkeys(key for row in rows for key in row if key != "bad"))


def as_json(data: Any) -> str:
    return json.dumps(data, indent=2, ensure_ascii=False)
