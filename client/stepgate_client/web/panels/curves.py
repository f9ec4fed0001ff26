"""A curve over the steps, with stops and findings marked. A click shows a step's details."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from contextlib import suppress
from shlex import quote
from typing import Any

from stepgate_client.api.errors import CommandError
from stepgate_client.api.results import Result
from stepgate_client.render.charts import bad_steps, non_finite_note, peak_note, thinning_note
from stepgate_client.render.markup import Content, tag
from stepgate_client.render.notebook import blocks_html
from stepgate_client.render.svg import COLORS
from stepgate_client.render.values import heading, one_line
from stepgate_client.web.overview import Overview, Row
from stepgate_client.web.session import PageState
from stepgate_client.web.widgets import (
    AXIS,
    BAD,
    FAINT,
    HELD,
    NUMBER_FORMAT,
    TOOLTIP,
    Chart,
    Choice,
    Markup,
    Panel,
    box,
)

MAX_RANK_LINES = 8
"""A larger job is drawn as the rank in focus against the spread of all."""
MAX_LABELS = 6
MAX_POINTS = 2048
_ZOOM = """() => {
    const zoom = getElement(%d).chart.getOption().dataZoom[0];
    emit(zoom.startValue, zoom.endValue, zoom.resets);
}"""
# It sends the step under the pointer, and how many steps 8 pixels are.
_CLICK = """e => {
    const chart = getElement(%d).chart, box = chart.getDom().getBoundingClientRect();
    const x = e.clientX - box.left, step = at => chart.convertFromPixel({xAxisIndex: 0}, at);
    if (chart.containPixel('grid', [x, e.clientY - box.top])) emit(step(x), step(x + 8) - step(x));
}"""
_STATISTICS = ("mean", "min", "max", "std", "norm", "zeros")
_SHORT_NUMBER = "v => v && (Math.abs(v) >= 1e5 || Math.abs(v) < 1e-3) ? v.toExponential(1) : v"


class CurvesPanel(Panel):
    def __init__(self, session: PageState) -> None:
        super().__init__(session, "Curves")
        statistic = session.bookmark.recall("statistic")
        self._name = session.bookmark.recall("curve") or "loss"
        self._statistic = statistic if statistic in _STATISTICS else "mean"
        self._zoom: tuple[int, int] | None = None
        self._zoom_resets = 0
        """A zoom is reported late. It carries this count, so that it cannot undo a later reset."""
        self._step: int | None = None
        self._series: list[Row] = []
        self._span = 0, 1
        with self.bar:
            self._names = Choice("Curve", self._pick_name)
            self._statistics = Choice("Statistic", self._pick_statistic)
            self._resets = Markup("resets", self._reset)
        for choice in (self._names, self._statistics):
            choice.offer({}, None)
        with self.body, box("beside"):
            with box("plot"):
                self._chart = Chart("fill")
                self._legend = Markup("legend")
            self._details = Markup("step-details stepgate", self._reset)
        self._chart.on(
            "chart:datazoom",
            self._zoomed,
            js_handler=_ZOOM % self._chart.id,
            throttle=0.3,
            leading_events=False,
        )
        self._chart.on("click", self._clicked, js_handler=_CLICK % self._chart.id)

    def _pick_name(self, name: str) -> None:
        self._name = name
        self.session.bookmark.note(curve=name)
        self.redraw()  # If it cannot be drawn, the list must go back to the one that is.

    def _pick_statistic(self, statistic: str) -> None:
        self._statistic = statistic
        self.session.bookmark.note(statistic=statistic)
        self.session.wake()

    def _zoomed(self, event: Any) -> None:
        if event.args[2] != self._zoom_resets:
            return
        first, last = math.floor(event.args[0]), math.ceil(event.args[1])
        whole = first <= self._span[0] and last >= self._span[1]
        self._zoom = None if whole else (max(0, first), max(0, first, last))
        self.session.wake()

    def _clicked(self, event: Any) -> None:
        self._step = snapped(self._series, *map(float, event.args))
        self.session.wake()

    def _reset(self, what: str) -> None:
        if what == "zoom":
            self._zoom, self._zoom_resets = None, self._zoom_resets + 1
        else:
            self._step = None
        self.session.wake()

    def can_draw(self, now: Overview) -> bool:
        return bool(now.stop) and not now.trouble

    def inputs(self, now: Overview) -> object:
        chosen = self._name, self._statistic, self._zoom, self._zoom_resets, self._step
        return now.place, now.workers, now.findings, now.warnings, chosen

    async def _plot(self, now: Overview, name: str, steps: str = "") -> Result:
        lines = "--ranks" if len(now.workers) <= MAX_RANK_LINES else "--spread"
        options = f"-s {self._statistic} --points {MAX_POINTS} {lines} {steps}"
        return await self.session.look(f"plot {quote(name)} {options}")

    async def _curves(self, now: Overview) -> tuple[str, Result]:
        """The chosen curve; failing that, one that this job has."""
        for name in dict.fromkeys((self._name, "loss", "step_time")):
            with suppress(CommandError):
                return name, await self._plot(now, name)
        if step := now.stop["step"]:
            raise CommandError(
                f"The job is at step {step:,}, but this server has seen none of its steps finish. "
                "Curves begin with the first that it sees."
            )
        raise CommandError("No step has finished yet.")

    async def draw(self, now: Overview) -> None:
        if now.job != self._job:
            self._zoom = self._step = None
        name, result = await self._curves(now)
        names = *result["recorded"]["names"], name
        self._names.offer({each: one_line(each) for each in names}, name, least=1)
        statistics = _STATISTICS if name in result["recorded"]["watched"] else ()
        self._statistics.offer({each: each for each in statistics}, self._statistic)
        series = shown = result["series"]
        if self._zoom is not None:
            with suppress(CommandError):
                shown = (await self._plot(now, name, "--steps {}:{}".format(*self._zoom)))["series"]
                series = with_detail(series, shown)
        series = sorted(series, key=lambda one: (one["rank"] is None, one["rank"] or 0))
        self._series = series
        blamed = {worker["rank"] for worker in now.workers if worker["bad"]}
        lines = [_line(one, one["rank"] in blamed, now.stop["rank"]) for one in series]
        self._show_chart(now, series, lines)
        peaks = {one["name"]: peak_note(one) for one in shown}
        instead = f"This is {name}: there is no curve of {self._name}."
        self._legend.show(
            tag("b.instead", instead) if name != self._name else None,
            *(
                tag(
                    "span",
                    tag("i.swatch", style=f"background:{line['color']}"),
                    f"{line['name']} {peaks.get(one['name'], '')}",
                    tag("span.bad", f" {note}") if (note := non_finite_note(one)) else None,
                )
                for line, one in zip(lines, series, strict=True)
            ),
            tag("span.faint", thinning_note(shown)),
        )
        self._resets.show(tag("button", "all steps", data_pick="zoom") if self._zoom else None)
        await self._show_step()

    def _show_chart(self, now: Overview, series: list[Row], lines: list[dict[str, Any]]) -> None:
        steps = [step for one in series for step in one["steps"][:1] + one["steps"][-1:]]
        first = min(steps, default=0)
        marks = [mark for mark in self._marks(now) if mark["xAxis"] >= first]
        self._span = first, last = first, max([*steps, *(m["xAxis"] for m in marks), first + 1])
        start, end = self._zoom or self._span
        zoom = {"startValue": start, "endValue": end, "filterMode": "weakFilter", "minValueSpan": 4}
        bad = [[step, 1] for step in sorted({step for one in series for step in bad_steps(one)})]
        dots = {"type": "scatter", "name": "NaN or Inf", "data": bad, "color": BAD, "symbolSize": 6}
        self._chart.show(
            grid={"left": 56, "right": 20, "top": 22, "bottom": 40},
            tooltip={**TOOLTIP, "trigger": "axis", ":valueFormatter": NUMBER_FORMAT},
            dataZoom=[
                {"type": "inside", "resets": self._zoom_resets, **zoom},
                {"type": "slider", "height": 12, "bottom": 4, "showDataShadow": False, **zoom},
            ],
            xAxis={
                **AXIS,
                "min": first,
                "max": last,
                "minInterval": 1,
                "splitLine": {"show": False},
            },
            yAxis=[
                {
                    **AXIS,
                    "scale": True,
                    "splitNumber": 4,
                    "axisLabel": {**AXIS["axisLabel"], ":formatter": _SHORT_NUMBER},
                },
                {"show": False, "min": 0, "max": 1},
            ],
            series=[
                *lines,
                {**dots, "yAxisIndex": 1, "tooltip": {":valueFormatter": "() => ''"}},
                {
                    "type": "line",
                    "data": [],
                    "markLine": {"silent": True, "symbol": "none", "data": marks},
                },
            ],
        )

    async def _show_step(self) -> None:
        self._details.set_visibility(self._step is not None)
        if self._step is None:
            return
        parts: list[Content] = [tag("button", "close", data_pick="step")]
        for name in ("batch", "layers"):
            try:
                blocks = (await self.session.look(f"{name} step {self._step}")).blocks
                parts.append(blocks_html(block for block in blocks if block.key != "more"))
            except CommandError as error:
                parts.append(tag("p.faint", str(error)))
        self._details.show(*parts)

    def _marks(self, now: Overview) -> list[dict[str, Any]]:
        """Every finding and warning has a line. Only the first few have room for a label."""
        placed = [each for each in (*now.findings, *now.warnings) if each["step"] is not None]
        found = {each["step"]: (place, each) for place, each in reversed(list(enumerate(placed)))}
        stops = {*self.session.seen.get(now.job, ()), *(stop["step"] for stop in now.stops)}
        here = now.stop["step"] if now.readable else None
        marks = [
            _mark(step, HELD if step == here else FAINT, "dashed", "stop" * (step == here))
            for step in sorted(stops - set(found))
        ]
        for step, (place, each) in found.items():
            label = heading(each["kind"]) * (place < MAX_LABELS)
            marks.append(_mark(step, HELD if each["warning"] else BAD, "solid", label))
        if self._step is not None:
            marks.append(_mark(self._step, COLORS[0], "dotted", ""))
        return marks


def snapped(series: Sequence[Row], step: float, reach: float) -> int | None:
    """The step that a click means: a NaN within `reach` steps, or a peak there, or the nearest."""
    points = [
        (at, float(value))
        for one in series
        for at, value in zip(one["steps"], one["values"], strict=True)
    ]
    near = [point for point in points if abs(point[0] - step) <= reach]
    if bad := [at for at, value in near if not math.isfinite(value)]:
        return int(min(bad))
    if near:
        return int(max(near, key=lambda point: (point[1], -abs(point[0] - step)))[0])
    return min((at for at, _ in points), key=lambda at: abs(at - step), default=None)


def with_detail(whole: Sequence[Row], parts: Sequence[Row]) -> list[Row]:
    """Put the fuller points of a stretch in place of each line's own."""
    detail, series = {one["name"]: one for one in parts}, []
    for one in whole:
        part = detail.get(one["name"], one)
        start = bisect_left(one["steps"], part["steps"][0])
        end = bisect_right(one["steps"], part["steps"][-1])
        joined = {key: one[key][:start] + part[key] + one[key][end:] for key in ("steps", "values")}
        series.append({**one, **joined})
    return series


def _line(series: Row, blamed: bool, focus: int) -> dict[str, Any]:
    """A line is named for its rank, so that none of the job's text reaches the chart."""
    rank = series["rank"]
    if rank is None:
        color = FAINT if series["name"] == "median" else "#8892a688"
    else:
        color = BAD if blamed else COLORS[rank % len(COLORS)]
    values = [None if isinstance(value, str) else value for value in series["values"]]
    return {
        "type": "line",
        "name": series["name"] if rank is None else f"rank {rank}",
        "data": [list(point) for point in zip(series["steps"], values, strict=True)],
        "color": color,
        "showSymbol": len(values) == 1,
        "lineStyle": {"width": 2 if rank == focus else 1},
        "z": 3 if rank == focus else 2,
    }


def _mark(step: int, color: str, dashes: str, label: str) -> dict[str, Any]:
    return {
        "xAxis": step,
        "lineStyle": {"color": color, "type": dashes, "opacity": 1 if label else 0.5},
        "label": {"show": bool(label), "formatter": label, "color": color, "align": "right"},
    }
