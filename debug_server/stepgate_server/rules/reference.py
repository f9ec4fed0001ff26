"""Rewrite the table of kinds in docs/findings.md from their declarations: `make docs`."""

import re
import sys
from pathlib import Path

from stepgate_server.rules.registry import in_order

_HEAD = "| kind | severity | meaning | rank to blame |\n|---|---|---|---|\n"


def with_table(page: str) -> str:
    rows = "".join(
        f"| `{kind.name}` | {kind.severity.name.lower()} | {kind.meaning} | {kind.blames} |\n"
        for kind in in_order()
    )
    return re.sub(rf"{re.escape(_HEAD)}(\|.*\n)*", lambda _: _HEAD + rows, page, count=1)


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_text(with_table(file.read_text()))
