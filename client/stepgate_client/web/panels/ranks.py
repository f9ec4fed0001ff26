"""Every rank's state: a row each for a small job, a square each for a large one."""

from __future__ import annotations

from collections import Counter

from stepgate_client.render.markup import Html, classes, tag
from stepgate_client.render.values import cell
from stepgate_client.web.overview import Overview, Row
from stepgate_client.web.session import PageState
from stepgate_client.web.widgets import Markup, Panel

MAX_ROWS = 8
ROWS_UNDER_GRID = 3
MAX_NUMBERED = 96
"""With more ranks than this, the squares are too small to bear numbers."""


class RanksPanel(Panel):
    lingers = False  # A server that goes away may have released its ranks.

    def __init__(self, session: PageState) -> None:
        super().__init__(session, "Ranks")
        with self.bar:
            self._counts = Markup("aside")
        with self.body:
            # These may be drawn again before the button comes up, which would lose a click.
            self._grid = Markup("", self._focus, "mousedown")
            self._table = Markup("", self._focus, "mousedown")

    async def _focus(self, rank: str) -> None:
        await self.session.run(f"focus rank {rank}")

    def can_draw(self, now: Overview) -> bool:
        return bool(now.workers) and not now.trouble

    def inputs(self, now: Overview) -> object:
        return now.workers, now.place

    async def draw(self, now: Overview) -> None:
        workers, focus = now.workers, now.stop["rank"]
        counts = Counter(worker["state"] for worker in workers).most_common()
        self._counts.show(
            tag("span", tag("i.dot", data_state=state), f"{count:,} {state}")
            for state, count in counts
        )
        grid = None
        if len(workers) > MAX_ROWS:
            numbered = len(workers) <= MAX_NUMBERED
            squares = [_square(worker, focus, numbered) for worker in workers]
            grid = tag(f"div.squares{classes(numbered=numbered)}", squares)
            usual = counts[0][0]
            workers = sorted(
                workers, key=lambda w: (w["rank"] != focus, not w["bad"], w["state"] == usual)
            )[:ROWS_UNDER_GRID]
        self._grid.show(grid)
        head = [tag("th", "rank"), tag("th", "state")]
        head += [tag("th.number", name) for name in ("step", "loss", "ms")]
        rows = [_row(worker, focus) for worker in workers]
        self._table.show(tag("table", tag("tr", head, tag("th")), rows))


def _square(worker: Row, focus: int, numbered: bool) -> Html:
    facts = (f"rank {worker['rank']}", worker["state"], worker["host"], worker["note"])
    return tag(
        f"i{classes(culprit=worker['bad'], chosen=worker['rank'] == focus)}",
        worker["rank"] if numbered else None,
        title=" · ".join(filter(None, facts)),
        data_state=worker["state"],
        data_pick=worker["rank"],
    )


def _row(worker: Row, focus: int) -> Html:
    loss = worker["loss"]
    figures = (
        worker["step"],
        f"{loss:.4g}" if isinstance(loss, float) else loss,
        worker["step_ms"],
    )
    return tag(
        f"tr{classes(bad=worker['bad'], chosen=worker['rank'] == focus)}",
        tag("td", worker["rank"]),
        tag("td", tag("i.dot", data_state=worker["state"]), worker["state"]),
        (tag("td.number", cell("", figure)) for figure in figures),
        tag("td.note", worker["note"], title=worker["note"]),
        title=f"{worker['host']}, pid {worker['pid']}",
        data_pick=worker["rank"],
        tabindex=0,
    )
