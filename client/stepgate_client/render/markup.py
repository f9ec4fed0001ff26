"""HTML built from parts, in which a plain string can only ever be text."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from typing import TypeAlias

from stepgate_client.render.values import lines


class Html(str):
    """Markup that is trusted. Any other string is escaped on its way into a tag."""


Content: TypeAlias = "str | int | Iterable[Content] | None"


def join(*parts: Content) -> Html:
    return Html("".join(map(_markup, parts)))


def tag(selector: str, *children: Content, **attributes: object) -> Html:
    """An element, as in `tag("td.number", 3, data_rank=1)`. Empty children are left out."""
    name, *classes = selector.split(".")
    attributes = {"class": " ".join(filter(None, classes)) or None, **attributes}
    listed = "".join(
        f' {key.replace("_", "-")}="{_markup(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{listed}>{join(children)}</{name}>")


def classes(**wanted: object) -> str:
    """The end of a selector: `classes(bad=True, open=False)` is ".bad"."""
    return "".join(f".{name}" for name, value in wanted.items() if value)


def _markup(part: Content) -> str:
    if part is None or isinstance(part, Html):
        return part or ""
    if isinstance(part, str | int):
        return escape("\n".join(lines(part)))
    return join(*part)
