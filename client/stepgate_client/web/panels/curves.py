"""The loss, the step time and watched statistics over steps, with stops and findings marked."""

from __future__ import annotations

from shlex import quote
from typing import Any

from stepgate_client.api.errors import CommandError
from stepgate_client.api.results import Result
from stepgate_client.render.charts import non_finite_note
from stepgate_client.render.markup import tag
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
    Chart,
    Choice,
    Markup,
    Panel,
)

MAX_RANK_LINES = 8
"""A larger job is drawn as the rank in focus against the spread of all."""
MAX_MARKED_FINDINGS = 20
_BUILT_IN = ("loss", "step_time")
_STATISTICS = ("mean", "min", "max", "std", "norm", "zeros")
_SHORT_NUMBER = "v => v && (Math.abs(v) >= 1e5 || Math.abs(v) < 1e-3) ? v.toExponential(1) : v"


class CurvesPanel(Panel):
    def __init__(self, session: PageState) -> None:
        super().__init__(session, "Curves")
        self._name, self._statistic = "loss", "mean"
        with self.bar:
            self._names = Choice("Curve", self._pick_name)
            self._statistics = Choice("Statistic", self._pick_statistic)
        for choice in (self._names, self._statistics):
            choice.offer({}, None)
        with self.body:
            self._chart = Chart("fill")
            self._legend = Markup("legend")

    def _pick_name(self, name: str) -> None:
        self._name = name
        self.session.wake()

    def _pick_statistic(self, statistic: str) -> None:
        self._statistic = statistic
        self.session.wake()

    def can_draw(self, now: Overview) -> bool:
        return bool(now.stop) and not now.trouble

    def inputs(self, now: Overview) -> object:
        return now.place, now.workers, len(now.findings), self._name, self._statistic

    async def _plot(self, now: Overview) -> tuple[str, Result]:
        """The chosen curve; failing that, one that this job has."""
        lines = "--ranks" if len(now.workers) <= MAX_RANK_LINES else "--spread"
        for name in dict.fromkeys((self._name, *_BUILT_IN)):
            try:
                return name, await self.session.look(
                    f"plot {quote(name)} -s {self._statistic} {lines}"
                )
            except CommandError:
                continue
        raise CommandError("No step has finished yet.")

    async def draw(self, now: Overview) -> None:
        name, result = await self._plot(now)
        self._names.offer({each: one_line(each) for each in result["recorded"]["names"]}, name)
        statistics = () if name in _BUILT_IN else _STATISTICS
        self._statistics.offer({each: each for each in statistics}, self._statistic)
        series = sorted(result["series"], key=lambda one: (one["rank"] is None, one["rank"] or 0))
        blamed = {worker["rank"] for worker in now.workers if worker["bad"]}
        lines = [_line(one, one["rank"] in blamed, now.stop["rank"]) for one in series]
        marks = self._marks(now)
        steps = [step for one in series for step in one["steps"][:1] + one["steps"][-1:]]
        first = min(steps, default=0)
        marks = [mark for mark in marks if mark["xAxis"] >= first]
        last = max([*steps, *(mark["xAxis"] for mark in marks), first + 1])
        mark_line = {"silent": True, "symbol": "none", "data": marks}
        self._chart.show(
            grid={"left": 56, "right": 20, "top": 22, "bottom": 22},
            tooltip={"trigger": "axis", "confine": True, ":valueFormatter": NUMBER_FORMAT},
            xAxis={
                **AXIS,
                "min": first,
                "max": last,
                "minInterval": 1,
                "splitLine": {"show": False},
            },
            yAxis={
                **AXIS,
                "scale": True,
                "splitNumber": 4,
                "axisLabel": {**AXIS["axisLabel"], ":formatter": _SHORT_NUMBER},
            },
            series=[*lines, {"type": "line", "data": [], "markLine": mark_line}],
        )
        self._legend.show(
            tag(
                "span",
                tag("i.swatch", style=f"background:{line['color']}"),
                line["name"],
                tag("span.bad", f" {note}") if (note := non_finite_note(one)) else None,
            )
            for line, one in zip(lines, series, strict=True)
        )

    def _marks(self, now: Overview) -> list[dict[str, Any]]:
        found = {
            finding["step"]: finding["kind"]
            for finding in reversed(now.findings[:MAX_MARKED_FINDINGS])
            if finding["step"] is not None
        }
        stops = {*self.session.seen.get(now.job, ()), *(stop["step"] for stop in now.stops)}
        here = now.stop["step"] if now.readable else None
        marks = [
            _mark(step, HELD if step == here else FAINT, "dashed", "stop" * (step == here))
            for step in sorted(stops - set(found))
        ]
        return marks + [_mark(step, BAD, "solid", heading(kind)) for step, kind in found.items()]


def _line(series: Row, blamed: bool, focus: int) -> dict[str, Any]:
    """A line is named for its rank, so that none of the job's text reaches the chart."""
    rank = series["rank"]
    if rank is None:
        color = FAINT if series["name"] == "median" else "#b9c0cc"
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
