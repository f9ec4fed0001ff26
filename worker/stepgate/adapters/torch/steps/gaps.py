"""With no DataLoader, tell loading from logging in the time between one run and the next.

A loop makes its batch above its call of the model, and logs and saves below it. So while the gaps
are long, a thread looks now and then at where the training thread is.
"""

import sys
import threading
from contextlib import suppress
from time import perf_counter, sleep

from stepgate.adapters.torch.context import context
from stepgate.adapters.torch.sites import Site, site_of
from stepgate.agent.threads import frames_in_thread

LONG_SECONDS = 0.01
"""A shorter gap is too short to make a straggler, and all of it counts."""
LOOKS_PER_GAP = 4
MAX_LOOKS = 256
"""The thread ends after this many looks with no long gap."""
MAX_FRAMES = 256


class Gaps:
    """Times the gaps between runs."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._seen: list[Site] = []
        self._period = 0.0
        self._looks_left = 0
        self._looker: threading.Thread | None = None

    def open(self) -> None:
        self._since, self._seen = perf_counter(), []

    def close(self, *, look_closer: bool) -> float:
        """A run is beginning. Return the seconds that went to making its batch."""
        since, seen, self._since = self._since, self._seen[:], None
        seconds = 0.0 if since is None else perf_counter() - since
        if seconds < LONG_SECONDS or not look_closer:
            return seconds
        self._period, self._looks_left = min(seconds / LOOKS_PER_GAP, 1.0), MAX_LOOKS
        if self._looker is None or not self._looker.is_alive():
            self._looker = threading.Thread(target=self._look, name="stepgate-gaps", daemon=True)
            with suppress(RuntimeError):  # The process may have no thread to spare.
                self._looker.start()
        call = site_of(sys._getframe(), MAX_FRAMES)
        return seconds * sum(_is_above(site, call) for site in seen) / max(len(seen), 1)

    def _look(self) -> None:
        while self._looks_left > 0:
            self._looks_left -= 1
            sleep(self._period)
            if self._since is not None:
                self._seen.append(_site_of_thread(context.thread))


def _site_of_thread(ident: int) -> Site:
    return [(frame.f_code, frame.f_lasti) for frame in frames_in_thread(ident)[:MAX_FRAMES]]


def _is_above(site: Site, call: Site) -> bool:
    """Whether `site` comes first in the function where the two stacks part."""
    for (code, offset), (other, called_at) in zip(reversed(site), reversed(call), strict=False):
        if code is not other or offset != called_at:
            return code is other and offset < called_at
    return False
