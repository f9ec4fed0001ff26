"""One tensor, or a slice of it, as a heat map and a histogram."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass
from shlex import quote
from typing import Any

import numpy as np
from nicegui import ui

from stepgate_client.api.errors import CommandError
from stepgate_client.render.markup import Content, tag
from stepgate_client.render.svg import COLORS
from stepgate_client.web.overview import Overview, Row
from stepgate_client.web.sampling import Sample, SliceAxes, Values, as_matrix, count_bins, sample
from stepgate_client.web.session import PageState
from stepgate_client.web.widgets import AXIS, BAD, RULE, TOOLTIP, Chart, Markup, Panel, box
from stepgate_common.language.expressions import subscripted
from stepgate_protos.v1.inspect_pb2 import ReadQuery

BINS = 40
MAX_NUMBERED = 12, 10
"""Up to this many rows and columns, each cell bears its number."""
_CHARACTERS_ACROSS = 50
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


@dataclass(frozen=True)
class CellNames:
    """Names the heat map's cells by the tensor's own indices, or else says that they are not."""

    axes: SliceAxes
    shape: list[int]
    """That of what is drawn."""
    own: bool

    @classmethod
    def of(cls, whole: list[int], shape: list[int], subscript: str) -> CellNames:
        parsed = subscripted(f"x{subscript}") if subscript else ("x", [])
        axes = parsed and SliceAxes.of(whole, parsed[1])
        return cls(axes or SliceAxes([range(size) for size in shape]), shape, bool(axes))

    def cell(self, offset: int) -> str:
        return f"{self.axes.index(offset)}" + " of the slice" * (not self.own)

    def edges(self, strides: tuple[int, int]) -> tuple[list[str], list[str]]:
        """The labels of the rows and of the columns: the indices that change along each."""
        rows, columns = as_matrix(self.shape)
        kept = [place for place, axis in enumerate(self.axes.axes) if isinstance(axis, range)]
        down = kept[:1] if rows > 1 or len(kept) == len(self.shape) > 1 else []

        def label(offset: int, places: list[int]) -> str:
            index = self.axes.index(offset)
            return ",".join(str(index[place]) for place in places)

        return (
            [label(row * columns, down) for row in range(0, rows, strides[0])],
            [label(column, kept[len(down) :]) for column in range(0, columns, strides[1])],
        )


class TensorPanel(Panel):
    def __init__(self, session: PageState) -> None:
        super().__init__(session, "Tensor")
        self._name, self._subscript = map(session.bookmark.recall, ("sliced", "slice"))
        with self.bar:
            self._title = Markup("subject")
        with self.body:
            with box("tools"):
                self._summary = Markup("summary")
                self._slice = ui.input(placeholder="slice, as [3, :5]", value=self._subscript)
                self._slice.classes("slice")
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
        return now.version, self.session.selection, self._subscript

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
        self.session.bookmark.note(sliced=self._subscript and self._name, slice=self._subscript)
        self._title.show(self._name, self._subscript)
        self._watcher.set_visibility(now.state == "held")
        subscript, whole = self._subscript, tensor["stats"]["shape"]
        expression = f"`{self._name}`{subscript}"
        text: Content = None
        try:
            if subscript:
                tensor = (await self.session.look(f"eval {quote(expression)}"))["tensor"]
            stats = tensor["stats"]
            if stats["count"] > 1 and stats["dtype"] not in _UNDRAWABLE:
                names = CellNames.of(whole, stats["shape"], subscript)
                await self._draw_charts(expression, stats, names)
            else:
                text = tag("pre.scalar" if stats["count"] == 1 else "pre", tensor["text"])
        except CommandError as error:  # The box stays in sight, for a better slice.
            text = tag("p.bad", str(error))
        self._summary.show(tensor["stats"]["summary"])
        self._text.show(text)
        self._text.set_visibility(text is not None)
        self._charts.set_visibility(text is None)

    async def _draw_charts(self, expression: str, stats: Row, names: CellNames) -> None:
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
        self._heat.show(**_heat_map(grid, names, low, high))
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


def _short(value: float, room: int) -> str:
    """A number with as many digits as fit in `room` characters, and at least one."""
    texts = [re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.{digits}g}") for digits in (4, 3, 2, 1)]
    return next((text for text in texts if len(text) <= room), texts[-1])


def _heat_map(grid: Sample, names: CellNames, low: float, high: float) -> dict[str, Any]:
    rows, columns = grid.values.shape
    numbered = rows <= MAX_NUMBERED[0] and columns <= MAX_NUMBERED[1]

    def cell(row: int, column: int, fault: str | None) -> dict[str, Any]:
        value = float(grid.values[row, column])
        name = f"{names.cell(int(grid.offsets[row, column]))} = {fault or f'{value:.6g}'}"
        item = {"name": name, "value": [column, row, 0 if fault else value]}
        if not numbered:
            return item
        text = fault or _short(value, _CHARACTERS_ACROSS // columns)
        color = "#fff" if fault or value > low / 2 + high / 2 else "#1d2433"
        return {**item, "label": {"formatter": text, "color": color}}

    layers = [np.isfinite(grid.values), *(test(grid.values) for _, _, test in _FAULTS.values())]
    labels = [None, *(label for label, _, _ in _FAULTS.values())]
    styles = [{"borderColor": RULE, "borderWidth": 1}] * len(layers)
    if max(rows, columns) > _FEW_CELLS:  # One small cell is easy to miss, so a fault's is larger.
        styles = [{}, *({"borderColor": each[1], "borderWidth": 4} for each in _FAULTS.values())]
    series = [
        {
            "type": "heatmap",
            "itemStyle": style,
            "progressive": 0,
            "label": {"show": numbered, "fontSize": 11 if columns <= 6 else 9},
            "data": [cell(row, column, label) for row, column in np.argwhere(layer).tolist()],
        }
        for layer, label, style in zip(layers, labels, styles, strict=True)
    ]
    ranges = [(low, high if high > low else low + 1, _RAMP)]
    ranges += [(0, 1, [color, color]) for _, color, _ in _FAULTS.values()]
    axis = {**AXIS, "type": "category", "splitLine": {"show": False}}
    down, across = names.edges(grid.strides)
    return {
        "grid": {"left": 44, "right": 12, "top": 20, "bottom": 4},
        "tooltip": {**TOOLTIP, "formatter": "{b}"},
        "xAxis": {**axis, "position": "top", "data": across},
        "yAxis": {**axis, "inverse": True, "data": down},
        "visualMap": [
            {"show": False, "seriesIndex": index, "min": a, "max": b, "inRange": {"color": colors}}
            for index, (a, b, colors) in enumerate(ranges)
        ],
        "series": series,
    }


def _bars(edges: list[float], counts: list[int]) -> dict[str, Any]:
    return {
        "grid": {"left": 44, "right": 12, "top": 10, "bottom": 22},
        "tooltip": {**TOOLTIP, "trigger": "axis", "formatter": "from {b}: {c}"},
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
