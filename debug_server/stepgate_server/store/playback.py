"""Fill a hub with the jobs of a recording."""

from stepgate_protos.errors import RecordingError
from stepgate_protos.recording.reader import Recording
from stepgate_server.core.hub import Hub
from stepgate_server.core.recorded import RecordedJob

MAX_JOBS = 200


def load(hub: Hub, folder: str) -> None:
    """Load the latest jobs. Raises RecordingError if there are none, or the file is damaged."""
    recording = Recording(folder)
    for number, name in list(recording.jobs().items())[-MAX_JOBS:]:
        if recording.workers(number):
            unique = hub.claim_name(name)
            hub.jobs[unique] = RecordedJob(unique, recording, number)
    if not hub.jobs:
        raise RecordingError(f"No job has been recorded in {folder} yet.")
