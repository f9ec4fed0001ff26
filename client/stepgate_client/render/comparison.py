"""A comparison of two runs, with its picture of the difference by layer and step."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from stepgate_client.api.blocks import Block
from stepgate_client.api.comparison import Comparison
from stepgate_client.render.layouts import BAD, FAINT, Screen
from stepgate_client.render.markup import Html, classes, tag
from stepgate_client.render.notebook import finding_card, stylesheet
from stepgate_client.render.terminal import PLAIN, render, render_lines, render_message
from stepgate_client.render.values import one_line

TERMINAL_ROWS, PAGE_ROWS, PAGE_STEPS = 24, 200, 20
_CELL, _NAME_WIDTH = 7, 28
_CAPTION = "The norm of the difference, as a share of the tensor's norm, by layer and step"


class Picture(NamedTuple):
    steps: list[int]
    panels: list[str]
    rows: dict[str, dict[tuple[str, int], float]]
    marked: tuple[str, str, int] | None
    """The layer, panel and step in which the runs part."""


def picture_of(comparison: Comparison, max_rows: int, max_steps: int) -> Picture:
    """Layers are merged into their parents until they fit, those far from the fault first."""
    found = comparison.findings[0] if comparison.findings else None
    steps, cells = comparison.steps, comparison.differences
    start = max(0, steps.index(found["step"]) - 1) if found else 0
    steps = steps[max(0, min(start, len(steps) - max_steps)) :][:max_steps]
    panels = ["output", "gradient" if any(c["gradient"] is not None for c in cells) else "weight"]
    layer = found and (found["module"] or "(model)")
    if found and (found["phase"] == "input" or found["cause"] == "loss"):
        layer = "(inputs)" if found["phase"] == "input" else "(loss)"
    layers = list(dict.fromkeys(cell["layer"] for cell in cells))
    for depth in range(8, 0, -1):
        shown = {name: name if name == layer else _cut(name, depth) for name in layers}
        if len(set(shown.values())) <= max_rows:
            break
    rows: dict[str, dict[tuple[str, int], float]] = {}
    for cell in (each for each in cells if each["step"] in steps):
        row = rows.setdefault(shown[cell["layer"]], {})
        for key in ((panel, cell["step"]) for panel in panels if cell[panel] is not None):
            row[key] = max(row.get(key, 0.0), cell[key[0]])
    names = [name for name, row in rows.items() if row]
    first = max(0, min(names.index(layer) - 2, len(names) - max_rows)) if layer in names else 0
    rows = {name: rows[name] for name in names[first : first + max_rows]}
    forward = found and found["phase"] in ("input", "forward")
    marked = (layer, panels[not forward], found["step"]) if found and layer else None
    return Picture(steps, panels, rows, marked)


def _cut(name: str, depth: int) -> str:
    return "".join(re.findall(r"[./]?[^./]+", name)[:depth]) or name


def _number(gap: float | None) -> str:
    return (
        "" if gap is None else f"{gap:.0e}".replace("e-0", "e-").replace("e+00", "") if gap else "0"
    )


def _style(gap: float | None) -> str:
    return FAINT if not gap or gap < 1e-5 else "yellow" if gap < 1e-2 else "red"


def comparison_text(comparison: Comparison, screen: Screen = PLAIN) -> str:
    steps = max(1, ((screen.width or 100) - _NAME_WIDTH - 2) // (2 * _CELL))
    picture = picture_of(comparison, TERMINAL_ROWS, min(steps, 5))
    parts = [render([Block("findings", "findings", comparison.findings)], screen)]
    if not comparison.exact or comparison.findings:
        parts.append(render_lines(_grid(picture), screen))
    closing = "\n".join(map(one_line, [comparison.outcome, *comparison.examined.unseen]))
    return "\n\n".join(filter(None, [*parts, render_message(closing, screen)]))


def _grid(picture: Picture) -> list[Text]:
    names = {name: one_line(name) for name in picture.rows}
    names = {
        k: n if cell_len(n) <= _NAME_WIDTH else "…" + n[1 - _NAME_WIDTH :] for k, n in names.items()
    }
    width, span = max(map(cell_len, ["step", *names.values()])), _CELL * len(picture.steps)
    numbers = "".join(f"{step:>{_CELL - 1}} " for step in picture.steps)
    lines = [
        Text(f"{_CAPTION}:", FAINT),
        Text(" " * width + "".join(f" {panel + 's':^{span}}" for panel in picture.panels), "bold"),
        Text(f"{'step':<{width}}" + f" {numbers}" * len(picture.panels), FAINT),
    ]
    for name, row in picture.rows.items():
        lines.append(line := Text(names[name] + " " * (width - cell_len(names[name]))))
        for panel in picture.panels:
            line.append(" ")
            for step in picture.steps:
                gap, here = row.get((panel, step)), picture.marked == (name, panel, step)
                cell = f"{_number(gap):>{_CELL - 1}}{'!' if here else ' '}"
                line.append(cell, f"{BAD} reverse" if here else _style(gap))
    return lines


def comparison_html(comparison: Comparison) -> Html:
    return tag("div.stepgate", tag("style", stylesheet()), comparison_body(comparison))


def comparison_body(comparison: Comparison) -> Sequence[Html]:
    picture = picture_of(comparison, PAGE_ROWS, PAGE_STEPS)
    span, cells = len(picture.steps), [(p, s) for p in picture.panels for s in picture.steps]
    head = [
        tag("tr", tag("th"), (tag("th", f"{panel}s", colspan=span) for panel in picture.panels)),
        tag("tr", tag("th", "step"), (tag("th.number", step) for _, step in cells)),
    ]
    rows = [
        tag(
            "tr",
            tag("td", name),
            (_cell(row.get(cell), picture.marked == (name, *cell)) for cell in cells),
        )
        for name, row in picture.rows.items()
    ]
    first, second = comparison.runs
    return [
        tag("p", f"{comparison.outcome} A is {first}, and B is {second}."),
        *map(finding_card, comparison.findings),
        tag("p.title", _CAPTION),
        tag("div.scrolls", tag("table.gaps", tag("thead", head), tag("tbody", rows))),
        tag("ul", (tag("li", sentence) for sentence in comparison.examined.unseen)),
    ]


def _cell(gap: float | None, marked: bool) -> Html:
    """From no colour at 1e-8 to the full colour at 1."""
    heat = max(0.0, min(1.0, 1 + math.log10(gap) / 8)) if gap else 0.0
    style = f"background:rgba(217,110,32,{0.75 * heat**2:.2f})"
    return tag(f"td.number{classes(first=marked)}", _number(gap), style=style)
