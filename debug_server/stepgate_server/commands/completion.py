"""Complete commands, flags, and the names of tensors, files and jobs."""

import asyncio
import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress

from async_timeout import timeout

from stepgate_common.control.checks import CHECKS
from stepgate_common.errors import StepgateError
from stepgate_common.language.command_line import MAX_LINE
from stepgate_protos.v1.console_pb2 import CompleteRequest, CompleteResponse
from stepgate_protos.v1.inspect_pb2 import ScriptQuery
from stepgate_server.commands.call import SETTINGS, Call
from stepgate_server.commands.handlers.frames import ask_script
from stepgate_server.commands.table import COMMANDS, find_command
from stepgate_server.core.hub import Hub

MAX_CANDIDATES = 200
COMPLETION_SECONDS = 2.0


async def complete(hub: Hub, request: CompleteRequest) -> CompleteResponse:
    line = request.line[:MAX_LINE]
    prefix = re.split(r"[\s`(\"']", line)[-1]
    call = Call(hub, request.context)
    call.context.stop = 0
    try:
        async with timeout(COMPLETION_SECONDS):
            words = await _words(call, line[: len(line) - len(prefix)].split(), prefix)
    except (StepgateError, asyncio.TimeoutError):
        words = []
    found = list(dict.fromkeys(word for word in words if word.lower().startswith(prefix.lower())))
    if len(found) > MAX_CANDIDATES:  # Offer the next scope, as a shell offers folders.
        scope = re.compile(r"[^/.]*[/.]?")
        ends = ((word, scope.match(word, len(prefix))) for word in found)
        found = list(dict.fromkeys(word[: end.end()] for word, end in ends if end))
    return CompleteResponse(replace=len(prefix), candidates=found[:MAX_CANDIDATES])


async def _words(call: Call, before: list[str], prefix: str) -> Iterable[str]:
    if not before:
        return sorted(COMMANDS)
    command = find_command(before[0])
    for option in command.options:
        if before[-1] in option.spellings and (option.value or option.choices):
            filtering = option.value == "FILTER"
            return call.held_worker().status.stop.filters if filtering else option.choices
    if prefix.startswith("-"):
        return [flag for option in command.options for flag in option.spellings]
    match command.completes:
        case "command":
            return sorted(COMMANDS)
        case "job":
            return call.hub.jobs
        case "setting":
            return SETTINGS if len(before) > 1 else ("show", "set")
        case "op" if command.name == "break" and len(before) == 1:
            with suppress(StepgateError):
                return [*(await call.index()).by_name, *CHECKS]
            return CHECKS
        case "op":
            return (await call.index()).by_name
        case "variable":
            return await _variables(call, prefix)
        case "tensor":
            return (await call.index()).producer
        case "file":
            nodes = (await call.index()).nodes
            return sorted({posixpath.basename(at.file) for node in nodes for at in node.stack})
    return ()


async def _variables(call: Call, prefix: str) -> Iterable[str]:
    """Complete a name, or the attribute after its last dot."""
    owner, dot, _ = prefix.rpartition(".")
    query = ScriptQuery(frame=call.frame, depth=1, expression=owner or None)
    shown = (await ask_script(call, call.worker(call.job()), query)).values[bool(owner) :]
    return [owner + dot + each.name for each in shown if each.name.isidentifier()]
