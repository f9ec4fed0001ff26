"""Read the stacks that `faulthandler` writes, for processes that cannot describe their own."""

import os
import re
from collections.abc import Callable

from stepgate.agent.usercode import MAX_FRAMES, is_user_file, with_text
from stepgate_common.frame import Location
from stepgate_protos.v1.finding_pb2 import RankStack

MAX_DUMP_BYTES = 2**20
_THREAD = re.compile(r"^(Current thread|Thread) 0x([0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def read_dump(
    dump: bytes, thread: int = 0, is_own: Callable[[str], bool] = is_user_file
) -> RankStack:
    """Describe the thread that was running, or else `thread`, if it was in the user's code."""
    threads = _THREAD.findall(dump.decode("unicode_escape", errors="replace"))
    threads.sort(key=lambda each: (each[0] == "Thread", int(each[1], 16) != thread))
    for kind, number, lines in threads:
        stack = RankStack()
        for file, line, function in _FRAME.findall(lines):
            if is_own(file):
                stack.frames.append(with_text(Location(file, int(line), function)))
            elif not stack.frames and f"{os.sep}stepgate{os.sep}" not in file:
                module = os.path.splitext(file)[0].removesuffix(f"{os.sep}__init__")
                stack.calling = f"{os.path.basename(module)}.{function}"
        del stack.frames[MAX_FRAMES:]
        if stack.frames and (kind != "Thread" or int(number, 16) == thread):
            return stack
    return RankStack()
