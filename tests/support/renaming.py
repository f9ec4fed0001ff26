"""Run a script on a real library that lacks a private name, as a later release of it might."""

import re
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path


def rename(package, *names):
    """Give these names another spelling in all of a package's source, as it is imported."""
    assert package not in sys.modules
    pattern = re.compile(rf"\b({'|'.join(names)})\b".encode())
    original = SourceFileLoader.get_code

    def get_code(loader, module):
        if module.partition(".")[0] == package:
            source, count = pattern.subn(rb"\1_renamed", loader.get_data(loader.path))
            if count:  # It is not written to the cache of bytecode.
                return loader.source_to_code(source, loader.path)
        return original(loader, module)

    SourceFileLoader.get_code = get_code


def after(statement, script):
    """Return Python's arguments to run `statement`, which may call `rename`, and then a script."""
    lines = [
        "import runpy",
        f"rename = runpy.run_path({str(Path(__file__))!r})['rename']",
        statement,
        f"runpy.run_path({str(script)!r}, run_name='__main__')",
    ]
    return "-c", "\n".join(lines)


def our_lines(stderr):
    return [line for line in stderr.splitlines() if line.startswith("stepgate:")]
