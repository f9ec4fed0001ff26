"""What the panels are made of."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from nicegui import ui

from stepgate_client.api.errors import CommandError, ServerError
from stepgate_client.render.markup import Content, join, tag
from stepgate_client.web.overview import Overview
from stepgate_client.web.session import PageState

PATIENCE_SECONDS = 1.0
"""After this long, a panel shows that it is waiting."""
# A canvas cannot use the stylesheet's colours, so these suit both a light and a dark page.
FAINT, RULE, BAD, HELD = "#7d8698", "#8892a633", "#e5392c", "#b7791f"
TOOLTIP: dict[str, Any] = {
    "confine": True,
    "backgroundColor": "var(--card)",
    "textStyle": {"color": "var(--ink)", "fontSize": 12},
}
AXIS: dict[str, Any] = {
    "axisLine": {"show": False},
    "axisTick": {"show": False},
    "axisLabel": {"color": FAINT, "fontSize": 11, "hideOverlap": True},
    "splitLine": {"lineStyle": {"color": RULE}},
}
NUMBER_FORMAT = "v => Number.isFinite(v) ? String(+v.toPrecision(5)) : '-'"
"""A JavaScript function, for a chart's labels."""
# Selecting text picks nothing, and Enter on a button is already a click.
_PICK = """e => {
    const picked = e.target.closest('[data-pick]');
    const entered = e.key === 'Enter' && e.target.tagName !== 'BUTTON';
    const selecting = !getSelection().isCollapsed && getSelection().containsNode(e.target, true);
    if (picked && (entered || (e.button === 0 && !selecting))) emit(picked.dataset.pick);
}"""
_WHY_EMPTY = {
    "waiting": "No job has joined yet.",
    "running": "The job is running. Pause it to look inside.",
    "hung": "The job hangs. The command `stacks` shows where each rank is.",
    "ended": "The job has ended.",
    "offline": "The server does not answer.",
}


def box(classes: str) -> ui.element:
    return ui.element().classes(classes)


class Markup(ui.html):
    """HTML from `tag`, so escaped. Clicking an element reports its `data-pick`."""

    def __init__(
        self,
        classes: str = "",
        on_pick: Callable[[str], object] | None = None,
        gesture: str = "click",
    ) -> None:
        super().__init__(sanitize=False)
        self.classes(classes)
        if on_pick:
            for event in (gesture, "keydown"):
                self.on(event, lambda picked: on_pick(str(picked.args)), js_handler=_PICK)

    def show(self, *parts: Content) -> None:
        self.set_content(str(join(parts)))

    def reveal(self, selector: str) -> None:
        """Scrolls a part to the middle, unless it is in sight."""
        self.client.run_javascript(f"""setTimeout(() => {{
            const list = getHtmlElement({self.id}), part = list.querySelector('{selector}');
            if (!part) return;
            const top = part.getBoundingClientRect().top - list.getBoundingClientRect().top;
            if (top < 0 || top > list.clientHeight - 60)
                list.scrollTop += top - list.clientHeight / 2;
        }}, 50)""")


class Choice(ui.select):
    """A small drop-down list. `on_pick` hears the user's choices, and not the program's."""

    def __init__(self, name: str, on_pick: Callable[[Any], object]) -> None:
        super().__init__({})
        self.props("dense borderless options-dense").classes("choice")
        self.props["aria-label"] = name
        self._offered: object = None
        self.on_value_change(lambda e: None if e.value == self._offered else on_pick(e.value))

    def offer(self, labels: Mapping[Any, str], value: object, least: int = 2) -> None:
        """Shows these choices, if there are at least `least` of them."""
        self._offered = value if value in labels else None
        if (labels, self._offered) != (self.options, self.value):
            self.set_options(dict(labels), value=self._offered)
        self.set_visibility(len(labels) >= least)


class Chart(ui.echart):
    def __init__(self, classes: str) -> None:
        super().__init__({})
        self.classes(classes)

    def show(self, **options: Any) -> None:
        options["animation"] = False
        if options != self.options:
            self.props["options"] = options
            self.update()


class Card:
    """A titled part of the page."""

    def __init__(self, session: PageState, title: str) -> None:
        self.session = session
        with ui.element("section").classes(f"card {title.lower()}") as self.card:
            with box("bar") as self.bar:
                Markup().show(tag("h2", title))
            self.body = box("body")


class Panel(Card, ABC):
    """A card that is drawn from the job's data, again whenever its `inputs` change."""

    lingers = True
    """Whether the last drawing stays, faded, while none can be made. Nothing then jumps about."""

    def __init__(self, session: PageState, title: str) -> None:
        super().__init__(session, title)
        with self.card:
            self._message = Markup("empty")
        self._drawn_from: object = None
        self._job = ""
        self._say("")

    def can_draw(self, now: Overview) -> bool:
        return now.readable

    @abstractmethod
    def inputs(self, now: Overview) -> object:
        """Whatever the drawing depends on."""

    @abstractmethod
    async def draw(self, now: Overview) -> None:
        """Fetches and draws. A CommandError's words are shown in place of the drawing."""

    def redraw(self) -> None:
        """Draws again, even from the same inputs."""
        self._drawn_from = None
        self.session.wake()

    async def refresh(self) -> None:
        now = self.session.overview
        if not self.can_draw(now):
            self._drawn_from = None
            passing = now.job == self._job and now.state in ("running", "offline")
            if passing and self.lingers and self.body.visible:
                self.card.classes(add="stale")
            else:
                self._say(_WHY_EMPTY[now.state])
            return
        if (inputs := self.inputs(now)) == self._drawn_from:
            return
        drawing = asyncio.create_task(self.draw(now))
        try:
            while not (await asyncio.wait([drawing], timeout=PATIENCE_SECONDS))[0]:
                if self.session.overview.place != now.place:
                    self._drawn_from = None
                    return  # A rank that is slow to answer must not keep the next stop waiting.
                if not self.body.visible:
                    self._say("Waiting for an answer…")
                elif now.readable:
                    self.card.classes(add="stale")
            drawing.result()
        except ServerError:
            return  # The header says so.
        except CommandError as error:
            if await self.session.has_left(now):
                self._drawn_from = None
                return  # The error is only that the job moved on meanwhile.
            self._say(str(error))
        else:
            self._say(None)
        finally:
            drawing.cancel()
        self._drawn_from, self._job = inputs, now.job

    def _say(self, message: str | None) -> None:
        self.card.classes(remove="stale")
        self._message.show(message)
        self._message.set_visibility(message is not None)
        self.body.set_visibility(message is None)
