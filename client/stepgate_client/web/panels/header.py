"""The top of the page: where the job is, the buttons that move it, and its findings."""

from __future__ import annotations

from functools import partial
from shlex import quote

from nicegui import ui

from stepgate_client.render.markup import Content, classes, tag
from stepgate_client.render.notebook import finding_card
from stepgate_client.render.reports import finding_headline
from stepgate_client.render.values import heading, one_line
from stepgate_client.web.overview import Overview, Row
from stepgate_client.web.session import PageState
from stepgate_client.web.widgets import Choice, Markup, box
from stepgate_common.findings import identity

MAX_FINDINGS = 8
# Each button's icon, its command, and the states in which it can be pressed.
_BUTTONS = {
    "Continue": ("play_arrow", "continue -b", ("held",)),
    "Step": ("redo", "step", ("held",)),
    "Next": ("south", "next", ("held",)),
    "Pause": ("pause", "pause", ("running",)),
    "Skip": ("block", "skip", ("held",)),
}
_HINTS = {
    "Continue": "Go on until a breakpoint, a fault or the end",
    "Step": "Do one update of the weights",
    "Next": "Run to the script's next line",
    "Pause": "Hold every rank at one step",
    "Skip": "Drop this step's update on every rank",
}
_CUT_OFF = (
    "This page has lost ",
    tag("code", "stepgate web"),
    ", so what it shows may be out of date. If that was started again, open the new address that "
    "it printed: the token changes at each start.",
)


class Header:
    def __init__(self, session: PageState) -> None:
        self._session = session
        self._tabs: dict[str, Row] = {}
        with ui.element("header"):
            Markup().show(tag("h1", "Stepgate"))
            self._jobs = Choice("Job", lambda job: session.run(f"focus job {quote(job)}"))
            # The stylesheet shows what is `cut-off`, since no word can come from here by then.
            Markup("cut-off").show(tag("span.state", "disconnected", data_state="offline"))
            self._position = Markup("position")
            self._stops = Choice("Stop", lambda stop: session.run(f"goto {stop}"))
            with box("buttons") as self._controls:
                self._buttons = {name: self._button(name) for name in _BUTTONS}
        Markup("banner cut-off").show(tag("div.notice", _CUT_OFF))
        self._banner = Markup("banner", self._pick_finding)
        self.show(session.overview)

    def _button(self, name: str) -> ui.button:
        icon, command, _ = _BUTTONS[name]
        button = ui.button(
            name, on_click=partial(self._session.run, command), icon=icon, color=None
        )
        button.props["title"] = _HINTS[name]
        return button.props("flat dense no-caps").classes(name.lower())

    def _pick_finding(self, number: str) -> None:
        if finding := self._tabs.get(number):
            self._session.pick_finding(finding)
            self.show(self._session.overview)

    def show(self, now: Overview) -> None:
        self._jobs.offer({job: one_line(job) for job in now.jobs}, now.job, least=1)
        detail = "when last heard of" if now.trouble and now.stop else now.stop.get("detail")
        self._position.show(
            tag(f"span.state{classes(fault=now.fault)}", now.state, data_state=now.state),
            tag("span.where", now.stop.get("where")),
            tag("span.reason.faint", detail),
        )
        stops = {
            stop["stop"]: f"stop {stop['stop']} · step {stop['step']}" + " · fault" * stop["bad"]
            for stop in now.stops
        }
        self._stops.offer(stops, now.stop_number, least=1)
        self._controls.set_visibility(not now.stops)
        for name, (_, _, states) in _BUTTONS.items():
            self._buttons[name].set_enabled(now.state in states)
        self._banner.show(self._notice(now), self._findings(now))

    def _notice(self, now: Overview) -> Content:
        if now.trouble:
            return tag("div.notice.trouble", now.trouble, " The page keeps trying.")
        if not now.stop:
            command = f"stepgate run --debugger {self._session.address} -- python train.py"
            return tag("div.notice", "Waiting for a job. Start one with ", tag("code", command))
        return None

    def _findings(self, now: Overview) -> Content:
        """One finding in full. The others are tabs."""
        self._tabs = {str(number): each for number, each in enumerate(now.findings[:MAX_FINDINGS])}
        if not now.findings or (shown := self._session.finding) is None:
            return None
        tabs = [
            tag(
                f"button.chip{classes(chosen=identity(each) == identity(shown))}",
                f"{heading(each['kind'])} · {finding_headline(each)}",
                data_pick=number,
            )
            for number, each in self._tabs.items()
        ]
        if rest := len(now.findings) - len(self._tabs):
            tabs.append(tag("span.faint", f"and {rest} more: `findings` lists them"))
        return [tag("div.chips", tabs) if len(tabs) > 1 else None, finding_card(shown)]
