"""Start one of Stepgate's own programs."""

import sys

# `python -m` would let the user's modules, in the working directory, shadow ours.
_RUN = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def module_command(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-c", _RUN, module, *arguments]
