"""The user's code: which lines made each op, and the text of those files."""

import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from stepgate_common.frame import Location
from stepgate_server.tfdbg.limits import MAX_OPS, Allowance
from stepgate_server.tfdbg.messages import Message, ProtocolError, parse
from stepgate_server.tfdbg.process import LocalProcess

MAX_FRAMES = 32
MAX_SOURCE_BYTES = 16 << 20
MAX_UNCLAIMED = 64
"""How many tracebacks may wait for the run that follows them."""

Stack = tuple[Location, ...]
_TENSORFLOW = re.compile(r"[/\\](tensorflow[/\\]python|tf_keras|keras[/\\]src)[/\\]|^<frozen")
_LIBRARY = re.compile(r"(site|dist)-packages|[/\\]lib(64)?[/\\]python3[.\d]*[/\\]")
_LINE_OVERHEAD = 64


class Code:
    """One graph's tracebacks. With no `data`, the empty ones of a worker that sends none."""

    def __init__(self, data: bytes = b"") -> None:
        message = parse("Tracebacks", data)
        if len(message.op_log.stacks) > MAX_OPS:
            del message.op_log.stacks[MAX_OPS:]
        reader = _StackReader(message.op_log.words)
        self.stacks: Mapping[str, Stack] = {
            entry.op: reader.read(entry.stack) for entry in message.op_log.stacks
        }
        """Each op's frames, innermost first, in the order in which the ops were made."""
        self.call = _StackReader(message.call_words).read(message.call_stack)
        """The `Session.run` that sent them."""
        self.files = {at.file for stack in {self.call, *self.stacks.values()} for at in stack}
        self.sources: dict[str, Sequence[str]] = {}

    def lines(self, file: str) -> Sequence[str]:
        return self.sources.get(file, ())


class _StackReader:
    def __init__(self, words: Iterable[Message]) -> None:
        self._words = {word.id: word.text for word in words}
        self._outside = {key for key, text in self._words.items() if not _TENSORFLOW.search(text)}
        self._own = {key for key in self._outside if not _LIBRARY.search(self._words[key])}
        self._known: dict[bytes, Stack] = {}

    def read(self, data: bytes) -> Stack:
        """Return the user's frames; for an installed program, any but TensorFlow's."""
        if data not in self._known:
            frames = [
                at for at in parse("Stack", data).frames if at.file in self._outside and at.line > 0
            ]
            kept = [at for at in frames if at.file in self._own] or frames
            self._known[data] = tuple(
                Location(self._words[at.file], at.line, self._words.get(at.function, ""))
                for at in reversed(kept[-MAX_FRAMES:])
            )
        return self._known[data]


class Deliveries:
    """Tracebacks and sources come on connections of their own, before the run that they are for."""

    def __init__(self, allowance: Allowance) -> None:
        self._allowance = allowance
        self._unclaimed: deque[tuple[str, LocalProcess | None, Code]] = deque(maxlen=MAX_UNCLAIMED)

    def add(self, host: str, process: LocalProcess | None, code: Code, size: int) -> None:
        """Keep tracebacks for the next run from `host`. With no room, it has no source lines."""
        if code.stacks and self._allowance.take(code, 4 * size):
            self._unclaimed.append((host, process, code))

    def add_sources(self, host: str, files: Mapping[str, Sequence[str]]) -> None:
        for path, lines in files.items():
            size = sum(map(len, lines)) + _LINE_OVERHEAD * len(lines)
            for sender, _, code in self._unclaimed:
                wanted = sender == host and path in code.files and path not in code.sources
                if wanted and size <= MAX_SOURCE_BYTES and self._allowance.take(code, size):
                    code.sources[path] = lines

    def claim(self, host: str, process: LocalProcess | None, ops: Sequence[str]) -> Code | None:
        """Take this sender's tracebacks that know most of these ops; of equals, the newest."""
        offers = [
            entry
            for entry in reversed(self._unclaimed)
            if entry[0] == host and (process is None or entry[1] in (None, process))
        ]
        best = max(offers, key=lambda entry: sum(op in entry[2].stacks for op in ops), default=None)
        if best is None:
            return None
        self._unclaimed.remove(best)
        return best[2]


def read_sources(data: bytes) -> dict[str, Sequence[str]]:
    files = parse("Sources", data).files
    if len(files) > MAX_OPS:
        raise ProtocolError(f"A message may carry {MAX_OPS:,} source files.")
    most_lines = MAX_SOURCE_BYTES // _LINE_OVERHEAD
    return {file.path: file.lines[:] for file in files if len(file.lines) <= most_lines}
