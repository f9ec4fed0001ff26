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
_GIVEN = re.compile(rf"(?:{_NAME}=|(?<!\S)-{_NAME}\s+)[\"']?([^\s\"']+)", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")


class Secrets:
    """The values of the flags and variables whose names say that they are secret."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        line = " ".join(command)
        values = _GIVEN.findall(line) + _URL_PASSWORD.findall(
            " ".join([line, *environment.values()])
        )
        values += [value for name, value in environment.items() if re.fullmatch(_NAME, name, re.I)]
        self._values = sorted({v for v in values if len(v) >= MIN_LENGTH}, key=len, reverse=True)

    def removed_from(self, report: Report) -> Report:
        return replace(
            report, findings=self._cleaned(report.findings), warnings=self._cleaned(report.warnings)
        )

    def _cleaned(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: self._cleaned(value) for key, value in data.items()}
        if isinstance(data, list):
            return list(map(self._cleaned, data))
        for value in self._values if isinstance(data, str) else ():
            data = data.replace(value, "[secret]")
        return data
