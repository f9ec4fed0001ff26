"""Where Stepgate keeps what outlasts a run, when the user has named no place."""

import os
from pathlib import Path


def state_folder() -> Path:
    home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(os.path.expanduser(home), "stepgate").absolute()


def evidence_folder() -> Path:
    """The recording of every server that has no `--dir`."""
    return state_folder() / "evidence"
