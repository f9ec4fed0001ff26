"""The findings that the user has chosen not to hear of, by `--ignore` or in pyproject.toml."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import tomli

from stepgate_common.errors import StepgateError, quoted
from stepgate_common.language.patterns import near_names

MAX_SETTINGS_BYTES = 1 << 20


@dataclass(frozen=True)
class Ignore:
    """One `KIND[:GLOB]`."""

    kind: str
    glob: str
    source: str
    """Where it was given."""

    def matches(self, finding: Mapping[str, Any]) -> bool:
        """The glob is for the subject, the op, or the end of FILE or FILE:LINE."""
        if finding["kind"] != self.kind:
            return False
        file = finding.get("file")
        names = [finding.get("subject"), finding.get("op")]
        places = [file, f"{file}:{finding.get('line')}"] if file else []
        return (
            not self.glob
            or any(name == self.glob or fnmatchcase(name, self.glob) for name in names if name)
            or any(fnmatchcase(at, glob) for at in places for glob in (self.glob, f"*/{self.glob}"))
        )


def read_ignores(flags: Iterable[str]) -> list[Ignore]:
    """Those given as flags, and those of the nearest pyproject.toml."""
    ignores = [_parse(text, "--ignore") for text in flags]
    if file := _nearest_settings():
        ignores += [_parse(text, f"`ignore` in {file}") for text in _listed_in(file)]
    return ignores


def _parse(text: str, source: str) -> Ignore:
    kind, _, glob = (part.strip() for part in text.partition(":"))
    return Ignore(kind, glob, source)


def check_kinds(ignores: Iterable[Ignore], kinds: list[str]) -> None:
    for ignore in ignores:
        if ignore.kind not in kinds:
            near = near_names(ignore.kind, kinds)
            hint = f"Did you mean {near[0]}?" if near else f"The kinds are {', '.join(kinds)}."
            raise StepgateError(
                f"{ignore.source} names {quoted(ignore.kind)}, which is no kind of finding. {hint}"
            )


def _nearest_settings() -> Path | None:
    try:
        here = Path.cwd()
    except OSError:
        return None
    return next(filter(os.path.isfile, (f / "pyproject.toml" for f in (here, *here.parents))), None)


def _listed_in(file: Path) -> list[str]:
    try:
        if file.stat().st_size > MAX_SETTINGS_BYTES:
            raise ValueError("it is over 1 MiB")
        tools = tomli.loads(file.read_text(encoding="utf-8-sig")).get("tool")
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StepgateError(
            f"Cannot read {file} for its [tool.stepgate] settings: {reason}. Correct that file."
        ) from None
    match tools.get("stepgate", {}) if isinstance(tools, dict) else {}:
        case {"ignore": [*listed], **others} if not others and {*map(type, listed)} <= {str}:
            return listed
        case {**settings} if not settings:
            return []
    raise StepgateError(
        f"[tool.stepgate] in {file} takes one setting, a list of strings such as: "
        'ignore = ["straggler", "not_updated:head.*"]'
    )
