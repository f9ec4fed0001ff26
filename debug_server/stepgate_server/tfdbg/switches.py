"""The watches switched on in one stream, and so the replies that its worker waits for.

Replies are counted, not addressed, and no event says that the worker is waiting. A reply too few
hangs it; a reply too many releases its next breakpoint. Two rules keep the count exact:

- A watch is switched on only from off. An op reads its state once before it sends and again
  after, so any other change during a run could leave it unclear whether the op waits.
- Every watch is switched off when its run ends, so no state outlasts a stream or this server.
"""

from collections.abc import Callable, Iterable, Mapping

from stepgate_server.tfdbg.events import IDENTITY
from stepgate_server.tfdbg.limits import MAX_OPS
from stepgate_server.tfdbg.messages import make

DISABLED, READ_ONLY, READ_WRITE = 1, 2, 3


class Switches:
    def __init__(self, send: Callable[[bytes], None]) -> None:
        self.exact = True
        """False once a reply may have been spare, so that no op can be held in this stream."""
        self._send = send
        self._states: dict[str, int] = {}
        self._on: set[str] = set()
        self._strays: set[str] = set()
        self._unanswered = 0

    def knows(self, watch: str) -> bool:
        return watch in self._states

    def waits(self, watch: str) -> bool:
        """Whether the worker waits for a reply after this tensor."""
        return self._states.get(watch) == READ_WRITE

    def reply(self, wanted: Mapping[str, bool] | None = None) -> None:
        """Release the worker, and switch on these watches, each with whether it must wait."""
        new = {
            watch: READ_WRITE if waits else READ_ONLY
            for watch, waits in (wanted or {}).items()
            if self.exact and watch not in self._states
        }
        self._states.update(new)
        self._on.update(new)
        self._send(_reply(new.items()))

    def reply_all_off(self) -> None:
        """Switch every watch off. An op that was already sending may or may not wait."""
        changes = [(watch, DISABLED) for watch in self._on]
        for watch in self._strays - self._on:  # Disabling what is not enabled logs an error there.
            changes += [(watch, READ_ONLY), (watch, DISABLED)]
        self._on, self._strays, self.exact = set(), set(), False
        self._send(_reply(changes))

    def close(self) -> None:
        """The run is over, and the worker reads whatever comes until the stream ends."""
        if self._on or self._strays:
            self.reply_all_off()

    def note_stray(self, watch: str) -> None:
        """Note a tensor that was not asked for: an earlier server may have left it on."""
        if len(self._strays) < MAX_OPS:
            self._strays.add(watch)
        self._unanswered += 1

    @property
    def may_be_stuck(self) -> bool:
        return self._unanswered > 0

    def rescue(self, most: int) -> None:
        """Answer the strays, in case the worker is silent because it waits at one."""
        self.reply_all_off()
        for _ in range(min(self._unanswered - 1, most)):
            self._send(b"")
        self._unanswered = 0


def _reply(changes: Iterable[tuple[str, int]]) -> bytes:
    reply = make("Reply")
    for watch, state in changes:
        node, _, slot = watch.rpartition(":")
        reply.changes.add(state=state, node=node, slot=int(slot), debug_op=IDENTITY)
    return bytes(reply.SerializeToString())
