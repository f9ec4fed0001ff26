"""The findings that the user has chosen not to hear of, by `--ignore` or in pyproject.toml."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import tomli

from stepgate_common.errors import StepgateError, quoted
from stepgate_common.language.ignores import Ignore
from stepgate_common.language.patterns import near_names

MAX_SETTINGS_BYTES = 1 << 20
MAX_IGNORES_LENGTH = 30_000


def read_ignores(flags: Iterable[str]) -> list[Ignore]:
    """Those given as flags, and those of the nearest pyproject.toml."""
    ignores = [Ignore.parse(text, "--ignore") for text in flags]
    if file := _nearest_settings():
        ignores += [Ignore.parse(text, f"`ignore` in {file}") for text in _listed_in(file)]
    size = 0
    for ignore in ignores:
        size += len(str(ignore))
        if size > MAX_IGNORES_LENGTH or "\0" in str(ignore):
            raise StepgateError(
                f"Cannot take {quoted(str(ignore))} from {ignore.source}. What is ignored may have "
                f"{MAX_IGNORES_LENGTH:,} characters in all, and no NUL. A glob can name many."
            )
    return ignores


def ignore_flags(ignores: Iterable[Ignore]) -> list[str]:
    """For the command's own server, which then lists nothing under an ignored finding."""
    return [f"--ignore={ignore}" for ignore in ignores]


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
