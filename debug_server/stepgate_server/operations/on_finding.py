"""`--on-finding`: run the operator's own program, with the finding as JSON on its input."""

import asyncio
import json
import logging
import shlex
import shutil
import sys
from contextlib import suppress

from stepgate_common.errors import StepgateError
from stepgate_common.inspection.display import finding_row, strict
from stepgate_server.core.events import JobEvent

MAX_WAITING = 100
RUN_SECONDS = 60.0
_log = logging.getLogger("stepgate.server")


class FindingProgram:
    """Runs one at a time, with no shell, so nothing that a worker says can become a command."""

    def __init__(self, command: str) -> None:
        try:
            self._words = shlex.split(command)
        except ValueError as error:
            raise StepgateError(f"Cannot read --on-finding: {error}. Check its quotes.") from None
        if not self._words or shutil.which(self._words[0]) is None:
            raise StepgateError(
                f"--on-finding names no program that can be run: {command!r}. Give its full path."
            )
        self._waiting: asyncio.Queue[bytes] = asyncio.Queue(MAX_WAITING)

    def hear(self, event: JobEvent) -> None:
        if event.finding is None or event.finding.warning:
            return
        data = strict({"job": event.job.name, **finding_row(event.finding)})
        try:
            self._waiting.put_nowait(f"{json.dumps(data)}\n".encode())
        except asyncio.QueueFull:
            _log.warning("--on-finding is %d findings behind, so one was left out", MAX_WAITING)

    async def serve(self) -> None:
        """Run until cancelled."""
        while True:
            finding = await self._waiting.get()
            try:
                if status := await self._run(finding):
                    _log.warning("the --on-finding program exited with status %d", status)
            except asyncio.TimeoutError:
                _log.warning("the --on-finding program was ended after %g s", RUN_SECONDS)
            except OSError as error:
                _log.warning("the --on-finding program could not be run: %s", error)

    async def _run(self, finding: bytes) -> int | None:
        process = await asyncio.create_subprocess_exec(
            *self._words, stdin=asyncio.subprocess.PIPE, stdout=sys.__stderr__
        )
        try:
            await asyncio.wait_for(process.communicate(finding), RUN_SECONDS)
            return process.returncode
        finally:
            with suppress(ProcessLookupError):
                process.kill()
