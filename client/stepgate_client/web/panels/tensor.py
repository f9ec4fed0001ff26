"""One tensor, or a slice of it, as a heat map and a histogram."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from shlex import quote
from typing import Any

import numpy as np
from nicegui import ui

from stepgate_client.api.errors import CommandError
from stepgate_client.render.markup import Content, tag
from stepgate_client.render.svg import COLORS
from stepgate_client.web.overview import Overview, Row
from stepgate_client.web.sampling import Sample, Values, count_bins, sample
from stepgate_client.web.session import PageState
from stepgate_client.web.widgets import AXIS, BAD, Chart, Markup, Panel, box
from stepgate_protos.v1.inspect_pb2 import ReadQuery

BINS = 40
_FEW_CELLS = 32
_RAMP = ["#f1f5fb", "#a9c4ec", "#4f86dc", "#16356e"]
# By the key that counts it in a summary: each kind's label, its colour and its test.
_FAULTS: dict[str, tuple[str, str, Callable[[Values], Any]]] = {
    "nan": ("NaN", BAD, np.isnan),
    "pos_inf": ("+Inf", "#f79009", np.isposinf),
    "neg_inf": ("-Inf", "#c11574", np.isneginf),
}
_SHORT_COUNT = "v => v.toLocaleString('en', {notation: 'compact'})"
_UNDRAWABLE = ("bytes", "str", "object")


class TensorPanel(Panel):
    def __init__(self, session: PageState) -> None:
        super().__init__(session, "Tensor")
        self._name = self._subscript = ""
        with self.bar:
            self._title = Markup("subject")
        with self.body:
            with box("tools"):
                self._summary = Markup("summary")
                self._slice = ui.input(placeholder="slice, as [3, :5]").classes("slice")
                self._slice.props("dense borderless aria-label=Slice spellcheck=false")
                self._slice.on("keydown.enter", self._apply_slice)
                self._watcher = ui.button("Watch", on_click=self._watch, color=None)
                self._watcher.props("flat dense no-caps title='Record it at each step, as a curve'")
            self._text = Markup("scroll value")
            with box("charts") as self._charts:
                self._heat = Chart("fill heat")
                self._key = Markup("legend")
                self._histogram = Chart("histogram")

    def _apply_slice(self) -> None:
        typed = (self._slice.value or "").strip()
        self._subscript = typed if typed[:1] in ("", "[") else f"[{typed}]"
        self.session.wake()

    async def _watch(self) -> None:
        await self.session.run(f"watch {quote(self._name)}")

    def inputs(self, now: Overview) -> object:
        return now.place, self.session.edits, self.session.selection, self._subscript

    async def _choose(self, now: Overview) -> Row:
        """The tensor that was picked; else the stop's own; else the loss."""
        look, selection = self.session.look, self.session.selection
        self._title.show(selection.op if selection else None)
        if selection:
            return dict((await look(f"pt {quote(selection.tensor or selection.op)}"))["tensor"])
        for name in filter(None, ((now.fault or {}).get("subject"), now.stop["op"], "loss")):
            try:
                tensor: Row = (await look(f"pt {quote(name)}"))["tensor"]
            except CommandError:
                continue
            if not tensor["stats"]["unavailable"]:
                return tensor
        raise CommandError("Click an op in the graph to see its tensor.")

    async def draw(self, now: Overview) -> None:
        tensor = await self._choose(now)
        if tensor["name"] != self._name:
            self._name, self._subscript, self._slice.value = tensor["name"], "", ""
        self._title.show(self._name)
        self._watcher.set_visibility(now.state == "held")
        expression = f"`{self._name}`{self._subscript}"
        text: Content = None
        try:
            if self._subscript:
                tensor = (await self.session.look(f"eval {quote(expression)}"))["tensor"]
            stats = tensor["stats"]
            if stats["count"] > 1 and stats["dtype"] not in _UNDRAWABLE:
                await self._draw_charts(expression, stats)
            else:
                text = tag("pre.scalar" if stats["count"] == 1 else "pre", tensor["text"])
        except CommandError as error:  # The box stays in sight, for a better slice.
            text = tag("p.bad", str(error))
        self._summary.show(tensor["stats"]["summary"])
        self._text.show(text)
        self._text.set_visibility(text is not None)
        self._charts.set_visibility(text is None)

    async def _draw_charts(self, expression: str, stats: Row) -> None:
        link = self.session.link
        grid = await asyncio.to_thread(
            sample,
            lambda wanted: link.read(ReadQuery(expression=wanted)),
            expression,
            stats["shape"],
            any(stats[kind] for kind in _FAULTS),
        )
        if self._subscript:
            edges, counts = count_bins(grid.values, BINS)
        else:
            result = await self.session.look(f"hist {quote(self._name)} -b {BINS}")
            whole = result.get("histogram", {})
            edges, counts = whole.get("edges", []), whole.get("counts", [])
        finite = grid.values[np.isfinite(grid.values)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        self._heat.show(**_heat_map(grid, low, high))
        self._histogram.show(**_bars(edges, counts))
        ramp = tag("i.ramp", style=f"background:linear-gradient(90deg,{','.join(_RAMP)})")
        self._key.show(
            tag("span", f"{low:.4g}", ramp, f"{high:.4g}") if finite.size else None,
            (
                tag("b", tag("i.swatch", style=f"background:{color}"), f"{stats[kind]:,} {label}")
                for kind, (label, color, _) in _FAULTS.items()
                if stats[kind]
            ),
            tag("span.faint", _sampling_note(grid, stats["shape"])),
        )


def _sampling_note(grid: Sample, shape: list[int]) -> str:
    notes = ["later axes run across"] * (len(shape) > 2)
    if grid.strides != (1, 1):
        notes.append("one element of each {} × {}".format(*grid.strides))
    return "; ".join(notes)


def _heat_map(grid: Sample, low: float, high: float) -> dict[str, Any]:
    (rows, columns), (down, across) = grid.values.shape, grid.strides
    layers = [np.isfinite(grid.values), *(test(grid.values) for _, _, test in _FAULTS.values())]
    labels = [None, *(label for label, _, _ in _FAULTS.values())]
    styles = [{"borderColor": "#fff", "borderWidth": 1}] * len(layers)
    if max(rows, columns) > _FEW_CELLS:  # One small cell is easy to miss, so a fault's is larger.
        styles = [{}, *({"borderColor": each[1], "borderWidth": 4} for each in _FAULTS.values())]
    series = [
        {
            "type": "heatmap",
            "itemStyle": style,
            "progressive": 0,
            "data": [
                {
                    "name": f"[{row * down}, {column * across}] = {label or f'{value:.6g}'}",
                    "value": [column, row, value if math.isfinite(value) else 0],
                }
                for (row, column), value in zip(
                    np.argwhere(layer).tolist(), grid.values[layer].tolist(), strict=True
                )
            ],
        }
        for layer, label, style in zip(layers, labels, styles, strict=True)
    ]
    ranges = [(low, high if high > low else low + 1, _RAMP)]
    ranges += [(0, 1, [color, color]) for _, color, _ in _FAULTS.values()]
    axis = {**AXIS, "type": "category", "splitLine": {"show": False}}
    return {
        "grid": {"left": 44, "right": 12, "top": 20, "bottom": 4},
        "tooltip": {"confine": True, "formatter": "{b}"},
        "xAxis": {**axis, "position": "top", "data": list(range(0, columns * across, across))},
        "yAxis": {**axis, "inverse": True, "data": list(range(0, rows * down, down))},
        "visualMap": [
            {"show": False, "seriesIndex": index, "min": a, "max": b, "inRange": {"color": colors}}
            for index, (a, b, colors) in enumerate(ranges)
        ],
        "series": series,
    }


def _bars(edges: list[float], counts: list[int]) -> dict[str, Any]:
    return {
        "grid": {"left": 44, "right": 12, "top": 10, "bottom": 22},
        "tooltip": {"trigger": "axis", "confine": True, "formatter": "from {b}: {c}"},
        "xAxis": {
            **AXIS,
            "type": "category",
            "splitLine": {"show": False},
            "data": [f"{float(edge):.3g}" for edge in edges[:-1]],
        },
        "yAxis": {
            **AXIS,
            "splitNumber": 2,
            "minInterval": 1,
            "axisLabel": {**AXIS["axisLabel"], ":formatter": _SHORT_COUNT},
        },
        "series": [{"type": "bar", "data": counts, "color": COLORS[0], "barCategoryGap": "12%"}],
    }
