"""Keep a command's secrets out of its report, where an error's message may have repeated them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from stepgate_client.api.report import Report

MIN_LENGTH = 6
"""A shorter value is no secret, and would match ordinary text."""
_NAME = r"[\w.-]*(?:key|token|secret|passw(?:or)?d|credentials?|auth)(?![a-z])[\w.-]*"
_ASSIGNED = re.compile(rf"({_NAME})=(?=[\"']?([^\s\"']+))", re.IGNORECASE)
_FLAGGED = re.compile(rf"(?<!\S)-({_NAME})\s+(?=[\"']?(?!--)([^\s\"']+))", re.IGNORECASE)
"""Neither takes up the value: after a flag that has none comes the next flag."""
_PLACE = re.compile(r".*[_.-](file|path|dir|sock)", re.IGNORECASE)
_SURELY_SECRET = re.compile(r"token|secret|passw|credential|auth|api|access|private", re.IGNORECASE)
_FIELD = re.compile(r"[a-z_.]{1,20}")
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")


class Secrets:
    """The values of the flags and variables whose names say that they are secret."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        line = " ".join(command)
        named = [*_ASSIGNED.findall(line), *_FLAGGED.findall(line)]
        named += [pair for pair in environment.items() if re.fullmatch(_NAME, pair[0], re.I)]
        values = [value for name, value in named if _is_secret(name, value)]
        values += _URL_PASSWORD.findall(" ".join([line, *environment.values()]))
        self._values = sorted({v for v in values if len(v) >= MIN_LENGTH}, key=len, reverse=True)

    def removed_from(self, report: Report) -> Report:
        return replace(
            report,
            outcome=self._cleaned(report.outcome),
            examined=replace(report.examined, unseen=self._cleaned(report.examined.unseen)),
            findings=self._cleaned(report.findings),
            warnings=self._cleaned(report.warnings),
        )

    def _cleaned(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: self._cleaned(value) for key, value in data.items()}
        if isinstance(data, list):
            return list(map(self._cleaned, data))
        for value in self._values if isinstance(data, str) else ():
            data = data.replace(value, "[secret]")
        return data


def _is_secret(name: str, value: str) -> bool:
    """`--token_file /run/token` says where one is, and `--sort_key weight` names a field."""
    if _PLACE.fullmatch(name):
        return False
    return bool(_SURELY_SECRET.search(name)) or not _FIELD.fullmatch(value)
