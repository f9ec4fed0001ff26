"""What the page knows of a job at one moment, whether it runs or not."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from stepgate_client.api.errors import CommandError
from stepgate_client.web.link import PageConnection

Row = dict[str, Any]


@dataclass(frozen=True)
class Overview:
    """Rows are those of the commands with the same names. `stop` is empty if there is no job."""

    trouble: str = ""
    """Why the server cannot be asked. The rest is then the last that was known."""
    jobs: list[str] = field(default_factory=list)
    """Their names, newest first."""
    stop: Row = field(default_factory=dict)
    stop_number: int = 0
    fault: Row | None = None
    """The finding behind the present stop."""
    workers: list[Row] = field(default_factory=list)
    findings: list[Row] = field(default_factory=list)
    warnings: list[Row] = field(default_factory=list)
    breakpoints: list[Row] = field(default_factory=list)
    stops: list[Row] = field(default_factory=list)

    @property
    def job(self) -> str:
        return str(self.stop.get("job", ""))

    @property
    def state(self) -> str:
        """The job's state; or "offline", or "waiting" for a first job."""
        return "offline" if self.trouble else str(self.stop.get("state", "waiting"))

    @property
    def readable(self) -> bool:
        """Whether ops, tensors and source can be asked for."""
        return self.state in ("held", "recorded")

    @property
    def place(self) -> tuple[object, ...]:
        """This changes when the job moves, or the focus does."""
        return self.job, self.state, self.stop_number, self.stop.get("rank")

    @property
    def version(self) -> tuple[object, ...]:
        """This changes whenever the ops and their values may have, as by any console's `set`."""
        return *self.place, self.stop.get("changes")


def survey(link: PageConnection, last: Overview) -> Overview:
    jobs = [job.name for job in reversed(link.jobs.all())]
    if not jobs:
        return Overview()
    try:
        stop = link.look("focus")["stop"]
    except CommandError:  # The job or the rank in focus is gone, as after a server's restart.
        link.forget_focus()
        stop = link.look("focus")["stop"]
    number, fault = link.context.stop, last.fault
    if (stop["job"], stop["state"], number) != (last.job, last.state, last.stop_number):
        # Unlike `focus`, this turns to the rank that caused the stop, so it is asked only once.
        arrival = link.look("wait --timeout 0")
        stop, number = arrival["stop"], link.context.stop
        fault = next(iter(arrival.get("findings", ())), None)
    found = link.jobs.findings(stop["job"])
    return Overview(
        jobs=jobs,
        stop=stop,
        stop_number=number,
        fault=fault,
        workers=link.look("workers --all")["workers"],
        findings=[each for each in found if not each["warning"]],
        warnings=[each for each in found if each["warning"]],
        breakpoints=link.look("breakpoints --all")["breakpoints"],
        stops=link.look("stops --all")["stops"] if stop["state"] == "recorded" else [],
    )
