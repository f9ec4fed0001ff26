"""Attaches an unmodified script. `stepgate run` and `check` put this folder on PYTHONPATH.

Any Python that the command starts runs this, so it keeps to syntax that old versions read.
"""

import importlib
import os
import sys

_WARNED = "STEPGATE_BOOTSTRAP_WARNED"


def _run_the_hidden_one() -> None:
    """Import the `sitecustomize` that this one hides, and leave no trace on `sys.path`."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def _attach() -> None:
    try:
        from stepgate._connection import advise_on_watch, attach_frameworks

        attach_frameworks()
        advise_on_watch()
    except Exception as error:
        if not os.environ.get(_WARNED):
            os.environ[_WARNED] = "1"  # A launcher's children would each say it again.
            sys.stderr.write(
                f"stepgate: {sys.executable} cannot load Stepgate ({error}), so it runs "
                f"undebugged. In a clone of Stepgate, run: {sys.executable} -m pip install .\n"
            )


if __name__ == "sitecustomize":
    try:
        _run_the_hidden_one()
    finally:
        _attach()
