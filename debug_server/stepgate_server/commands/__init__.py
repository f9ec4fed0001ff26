"""The hosted command line."""

import importlib
import logging

from stepgate_common.errors import StepgateError
from stepgate_protos.v1.console_pb2 import ExecuteRequest, ExecuteResponse
from stepgate_server.commands import views
from stepgate_server.commands.call import Call
from stepgate_server.commands.parsing import parse, split
from stepgate_server.commands.table import find_command
from stepgate_server.core.hub import Hub

# Help lists the commands in this order.
_HANDLERS = (
    "moving revisiting breaking listing values graph outline source profiling "
    "series explaining jobs comparing "
    "changing console"
)
for _name in _HANDLERS.split():
    importlib.import_module(f"{__name__}.handlers.{_name}")

_MAX_SCREEN = 1000
_log = logging.getLogger("stepgate.server")


async def execute(hub: Hub, request: ExecuteRequest) -> ExecuteResponse:
    """Run one line. Whatever goes wrong comes back as the response's error."""
    response = ExecuteResponse(context=request.context)
    call = Call(hub, response.context)
    call.rows = min(request.rows or call.rows, _MAX_SCREEN)
    call.columns = min(request.columns or call.columns, _MAX_SCREEN)
    try:
        if tokens := split(request.line):
            command = find_command(tokens[0])
            if tokens[1:] == ["--help"] or tokens[1:] == ["-h"]:
                command, tokens = find_command("help"), ["help", command.name]
            response.command = call.name = command.name
            call.words, call.options = parse(command, tokens[1:])
            response.blocks.extend(await command.handler(call))
    except StepgateError as error:
        response.error = str(error)
    except Exception as error:
        _log.exception("the command %r failed", call.name)
        response.error = f"Stepgate failed on this command ({error!r:.300}). The job is unharmed."
    if job := hub.jobs.get(call.context.job) or call.find_job():
        call.context.stop = job.stop_number
        rank = call.context.rank if call.context.HasField("rank") else job.focus
        response.status = views.status_line(job, job.workers.get(rank) or job.workers[job.focus])
    return response
