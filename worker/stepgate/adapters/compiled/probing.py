"""Find out whether this release of a framework has a private name that a feature needs."""

from collections.abc import Callable
from contextlib import suppress

from stepgate.agent.log import warn


def probe(release: str, test: Callable[[], object], lost: str) -> bool:
    """Return whether `test` gives a true value and raises nothing. If not, say what is `lost`."""
    with suppress(Exception):
        if test():
            return True
    warn(f"with {release}, {lost}.")
    return False
