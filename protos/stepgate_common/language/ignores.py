"""`KIND[:GLOB]`, by which a user chooses not to hear of some findings."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from stepgate_protos.v1.finding_pb2 import Finding


@dataclass(frozen=True)
class Ignore:
    kind: str
    glob: str = ""
    source: str = ""
    """Where it was given."""

    @classmethod
    def parse(cls, text: str, source: str = "") -> "Ignore":
        kind, _, glob = (part.strip() for part in text.partition(":"))
        return cls(kind, glob, source)

    def __str__(self) -> str:
        return f"{self.kind}:{self.glob}"

    def matches(self, finding: Finding | Mapping[str, Any]) -> bool:
        """The glob is for the subject, the op, or the end of FILE or FILE:LINE."""
        if isinstance(finding, Finding):
            kind, names = finding.kind, [finding.subject, finding.op]
            file, line = finding.location.file, finding.location.line
        else:
            kind, names = finding["kind"], [finding.get("subject") or "", finding.get("op") or ""]
            file, line = finding.get("file") or "", finding.get("line") or 0
        places = [file, f"{file}:{line}"] if file else []
        return kind == self.kind and (
            not self.glob
            or any(name == self.glob or fnmatchcase(name, self.glob) for name in names if name)
            or any(fnmatchcase(at, glob) for at in places for glob in (self.glob, f"*/{self.glob}"))
        )
