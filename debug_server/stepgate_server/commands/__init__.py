"""The hosted command line."""

import importlib
import logging
import pkgutil
from contextlib import nullcontext

from stepgate_common.errors import StepgateError, UnsupportedError
from stepgate_common.language.command_line import split
from stepgate_common.transport.messages import copy_of
from stepgate_protos.v1.console_pb2 import ExecuteRequest, ExecuteResponse
from stepgate_server.commands import handlers, views
from stepgate_server.commands.call import Call
from stepgate_server.commands.parsing import parse
from stepgate_server.commands.table import Command, find_command
from stepgate_server.core.hub import Hub

# Help lists a group's commands in the order of these files, and then those of any other file.
_FIRST = (
    "moving stepping revisiting breaking frames variables listing values graph outline source "
    "profiling plotting histogram steps optimizer memory explaining "
    "jobs comparing changing rewinding console"
)
for _name in (*_FIRST.split(), *(each.name for each in pkgutil.iter_modules(handlers.__path__))):
    importlib.import_module(f"{handlers.__name__}.{_name}")

_MAX_SCREEN = 1000
_log = logging.getLogger("stepgate.server")


async def execute(hub: Hub, request: ExecuteRequest) -> ExecuteResponse:
    """Run one line. Whatever goes wrong comes back as the response's error."""
    response = ExecuteResponse(context=request.context)
    call = Call(hub, response.context)
    call.rows = min(request.rows or call.rows, _MAX_SCREEN)
    call.columns = min(request.columns or call.columns, _MAX_SCREEN)
    attends = bool(request.line)
    try:
        if tokens := list[str](split(request.line)):
            command = find_command(tokens[0])
            if command.reads_python:
                tokens = [*split(request.line, keep_empty=True)]
            if tokens[1:] == ["--help"] or tokens[1:] == ["-h"]:
                command, tokens = find_command("help"), ["help", command.name]
            response.command = call.name = command.name
            call.words, call.options = parse(command, tokens[1:])
            attends = command.attends
            with hub.console() if attends else nullcontext():
                _require(call, command)
                response.blocks.extend(await command.handler(call))
    except StepgateError as error:
        response.error, response.unsupported = str(error), isinstance(error, UnsupportedError)
    except Exception as error:
        _log.exception("the command %r failed", call.name)
        response.error = f"Stepgate failed on this command ({error!r:.300}). The job is unharmed."
    if job := hub.jobs.get(call.context.job) or call.find_job():
        call.context.stop = job.stop_number
        if attends and job.stopped:
            job.shown_stop = job.stop_number
        rank = call.context.rank if call.context.HasField("rank") else job.focus
        response.status = views.status_line(job, job.workers.get(rank) or job.workers[job.focus])
    return response


def _require(call: Call, command: Command) -> None:
    """The console's focus is left for the command to move, which may be a reason to refuse."""
    for capability in command.needs:
        Call(call.hub, copy_of(call.context)).job().require(capability)
