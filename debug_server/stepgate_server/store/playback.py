"""Fill a hub with the jobs of a recording."""

import logging

from stepgate_common.errors import RecordingError
from stepgate_common.recording.reader import RecordingReader
from stepgate_server.core.hub import Hub
from stepgate_server.core.recorded import RecordedJob

MAX_JOBS = 200
_log = logging.getLogger("stepgate.server")


def load(hub: Hub, folder: str) -> None:
    """Load the latest jobs. Raises RecordingError if there are none, or the file is damaged."""
    recording = RecordingReader(folder)
    jobs = [(number, name) for number, name in recording.jobs().items() if recording.has(number)]
    for number, name in jobs[-MAX_JOBS:]:
        unique = hub.directory.claim_name(name)
        hub.jobs[unique] = RecordedJob(unique, recording, number)
    if not hub.jobs:
        raise RecordingError(f"No job has been recorded in {folder} yet.")
    if len(jobs) > 1:
        _log.warning(
            "The recording has %d jobs, and this is the newest, %r. `jobs` lists %s, and "
            "`focus JOB` goes to one.",
            len(jobs),
            unique,
            "them" if len(jobs) <= MAX_JOBS else f"the last {MAX_JOBS}",
        )
