"""The page: where each panel stands, and when it is drawn."""

from __future__ import annotations

import asyncio
import json
from importlib.resources import files

from nicegui import ui

from stepgate_client.render.markup import Html, tag
from stepgate_client.render.notebook import stylesheet
from stepgate_client.web.bookmark import Bookmark
from stepgate_client.web.panels.console import ConsolePanel
from stepgate_client.web.panels.curves import CurvesPanel
from stepgate_client.web.panels.frames import FramesPanel
from stepgate_client.web.panels.graph import GraphPanel
from stepgate_client.web.panels.header import Header
from stepgate_client.web.panels.ranks import RanksPanel
from stepgate_client.web.panels.source import SourcePanel
from stepgate_client.web.panels.tensor import TensorPanel
from stepgate_client.web.session import PageState, SeenStops
from stepgate_client.web.widgets import box

CONNECT_SECONDS = 60.0


async def open_page(address: str, seen: SeenStops) -> None:
    """Builds the page for one browser tab, and keeps it current while the tab is open."""
    client = ui.context.client

    def write_query(query: str) -> None:
        client.run_javascript(f"history.replaceState(null, '', {json.dumps(f'?{query}')})")

    bookmark = Bookmark(client.request.query_params, write_query)
    session = PageState(address, seen, bookmark, lambda name, data: client.download(data, name))
    own_styles = Html((files(__package__) / "page.css").read_text(encoding="utf-8"))
    ui.add_head_html(tag("style", stylesheet(), own_styles))
    with box("stepgate app"):
        header = Header(session)
        with box("panels"):
            with box("stack"):
                ranks, graph = RanksPanel(session), GraphPanel(session)
                frames = FramesPanel(session)
            with box("stack"):
                source = SourcePanel(session)
                ConsolePanel(session)
            with box("stack"):
                curves, tensor = CurvesPanel(session), TensorPanel(session)

    async def show_job() -> None:
        await session.poll()
        header.show(session.overview)
        await ranks.refresh()

    try:
        await client.connected(CONNECT_SECONDS)
    except asyncio.TimeoutError:
        return  # It was fetched by something that is no browser.
    if client.is_deleted:
        return
    # Replaying a large model is slow, and must not hold up the rest.
    session.keep(show_job)
    for panel in (curves, frames, graph, source, tensor):
        session.keep(panel.refresh)
    try:
        await client.disconnected()
    finally:
        await session.close()
