"""The debugger's own kinds of block, laid out for a terminal: stops, findings and tensors."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from stepgate_client.api.blocks import Block
from stepgate_client.render.layouts import BAD, FAINT, NAME, Lines, Screen, labelled
from stepgate_client.render.values import cell, lines, one_line

MAX_LISTED = 4
MAX_FRAMES = 3
MAX_ROWS = 16
_HIGHLIGHT = "reverse"
_STATE_STYLES = {"held": "bold yellow", "running": "bold green", "hung": BAD}


def stop(block: Block, screen: Screen) -> Lines:
    data = block.data
    state = one_line(data["state"])
    headline = Text(one_line(data.get("where") or data.get("job") or ""), "bold")
    workers = {name: count for name, count in (data.get("workers") or {}).items() if count}
    if sum(workers.values()) > 1:
        counts = ", ".join(f"{count} {name}" for name, count in workers.items())
        if len(workers) == 1:
            counts = f"{sum(workers.values())} workers"
        headline = Text.assemble(headline, (f"  ({one_line(counts)})", "not bold dim"))
    yield labelled(f"{state.capitalize()}  ", headline, _STATE_STYLES.get(state, "bold"))
    for line in lines(data["detail"]) if data.get("detail") else ():
        yield labelled("  ", line)
    if data.get("source") and state not in ("running", "ended"):
        yield labelled(f"  {cell('line', data.get('line'))} │ ", one_line(data["source"].strip()))


def findings(block: Block, screen: Screen) -> Lines:
    for index, finding in enumerate(block.data):
        if index:
            yield Text()
        yield from _finding(finding)


def _finding(finding: Mapping[str, Any]) -> Lines:
    kind, style = one_line(finding.get("kind") or "finding"), BAD
    if finding.get("warning"):
        kind, style = f"warning: {kind}", _STATE_STYLES["held"]
    yield labelled(f"{kind}  ", _headline(finding), style)
    for label, at in places_of(finding):
        place = _short_path(at["file"]) + f":{at.get('line')}" * bool(at.get("line"))
        code = one_line((at.get("source") or "").strip())
        line = Text.assemble((one_line(place), NAME), "  ", (code, "bold"))
        yield labelled(f"  {label:<7}", line)
    yield from _listed("cause", lines(finding["message"]) if finding.get("message") else [], None)
    yield from _listed("rows", [rows_line(finding)] if finding.get("rows") else [], None)
    yield from _listed("layer", layer_lines(finding), None)
    inputs = [
        Text.assemble((one_line(stats.get("name")), NAME), "  ", one_line(stats.get("summary", "")))
        for stats in finding.get("inputs") or ()
    ]
    yield from _listed("input", inputs, MAX_LISTED)
    for frame in (finding.get("frames") or ())[:1]:
        variables = [
            Text.assemble((one_line(each["name"]), NAME), "  ", one_line(each["value"]))
            for each in frame["variables"]
        ]
        yield from _listed("local", variables, MAX_LISTED)
    yield from _listed("then", list(map(one_line, finding.get("consequences") or ())), MAX_LISTED)
    stacks = finding.get("stacks") or ()
    for stack in stacks[:MAX_LISTED]:
        yield from _listed("stack", [Text(stack_headline(stack)), *_frames(stack["frames"])], None)
    if len(stacks) > MAX_LISTED:
        yield labelled(f"  {'':<7}", Text(f"and {len(stacks) - MAX_LISTED} more stacks", FAINT))
    yield from _listed("fix", lines(finding["fix"]) if finding.get("fix") else [], None)


def places_of(finding: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    """Its line with a label. Where two runs part, it has one in each."""
    places = [(f"in {run['run']}", run) for run in finding.get("runs") or ()] or [("at", finding)]
    return [(one_line(label), at) for label, at in places if at.get("file")]


def rows_line(finding: Mapping[str, Any]) -> str:
    """The dataset rows, and whether they are only the batch in which the fault came."""
    rows = finding.get("rows") or []
    more = len(rows[MAX_ROWS:]) + (finding.get("rows_omitted") or 0)
    words = ", ".join(map(str, rows[:MAX_ROWS])) + f" and {more:,} more" * bool(more)
    part = "micro-batch" if (finding.get("micro_batches") or 0) > 1 else "batch"
    whole = f"  (the whole {part}: nothing tells its rows apart)" * bool(finding.get("whole_batch"))
    return one_line(words + whole)


def layer_lines(finding: Mapping[str, Any]) -> list[str]:
    return [one_line(f"{each['name']}  {each['summary']}") for each in finding.get("layers") or ()]


def stack_headline(stack: Mapping[str, Any]) -> str:
    """Whose stack it is, as in `ranks 0-2, 5 · in torch.distributed.barrier`."""
    ranks = sorted(stack.get("ranks") or ())
    runs = [[r for _, r in run] for _, run in groupby(enumerate(ranks), lambda e: e[1] - e[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    parts = [f"rank{'s' * (len(ranks) > 1)} {spans}" * bool(ranks), stack.get("process")]
    parts.append(stack.get("calling") and f"in {stack['calling']}")
    return one_line(" · ".join(filter(None, parts)))


def stack_lines(stacks: Sequence[Mapping[str, Any]]) -> Iterator[Text]:
    for stack in stacks:
        yield Text(stack_headline(stack), "bold")
        yield from _frames(stack["frames"], None)


def _frames(frames: Sequence[Mapping[str, Any]], limit: int | None = MAX_FRAMES) -> list[Text]:
    shown = [
        Text.assemble(
            (one_line(f"  {_short_path(frame['file'])}:{frame['line']}"), NAME),
            (one_line(f" {frame['function']}  "), FAINT),
            one_line((frame.get("text") or "").strip()),
        )
        for frame in frames[:limit]
    ]
    return shown + [Text(f"  and {len(frames) - len(shown)} more", FAINT)] * (
        len(frames) > len(shown)
    )


def finding_headline(finding: Mapping[str, Any]) -> str:
    """Where a finding is, as in `rank 2 · step 37 · forward · loss/Log:0`."""
    parts = [f"{key} {finding[key]}" for key in ("rank", "step") if finding.get(key) is not None]
    if finding.get("micro_batch") is not None and (finding.get("micro_batches") or 0) > 1:
        parts.append(f"micro-batch {finding['micro_batch']}")
    subject, op = finding.get("subject"), finding.get("op")
    parts.append(finding.get("phase") or "")
    parts.append(subject or "")
    if op and not (subject or "").startswith(op):
        parts.append(f"op {op}")
    return one_line(" · ".join(filter(None, parts)))


def _headline(finding: Mapping[str, Any]) -> Text:
    headline = Text.assemble((finding_headline(finding), "bold"))
    if finding.get("evidence"):
        headline.append(f"  [{one_line(finding['evidence']).replace('_', ' ')}]", FAINT)
    return headline


def _short_path(path: str) -> str:
    """A path from the folder of installed packages or the working directory, if it lies in one."""
    _, installed, within = path.rpartition("/site-packages/")
    if installed:
        return within
    try:
        return path.removeprefix(os.getcwd() + os.sep)
    except OSError:
        return path


def _listed(label: str, items: list[str] | list[Text], limit: int | None) -> Lines:
    shown: list[str | Text] = list(items[:limit])
    if len(shown) < len(items):
        shown.append(Text(f"and {len(items) - len(shown)} more", FAINT))
    for index, item in enumerate(shown):
        yield labelled(f"  {'' if index else label:<7}", item)


def tensor_headline(data: Mapping[str, Any]) -> str:
    """What follows a tensor's name: its rank, and its summary or else its type."""
    summary = (data.get("stats") or {}).get("summary")
    form = summary or f"{data.get('dtype') or ''} {cell('shape', data.get('shape'))}"
    rank = "" if data.get("rank") is None else f"rank {data['rank']} · "
    return one_line(rank + form)


def tensor(block: Block, screen: Screen) -> Lines:
    data = block.data
    yield labelled(f"{one_line(data['name'])}  ", tensor_headline(data), f"bold {NAME}")
    if not data.get("text"):
        return
    for line in _highlighted(data["text"], data.get("highlights") or []).split(allow_blank=True):
        yield line
        if line.spans and not screen.color:
            carets = ""
            for span in line.spans:
                carets = carets.ljust(cell_len(line.plain[: span.start]))
                carets += "^" * cell_len(line.plain[span.start : span.end])
            yield Text(carets)


def _highlighted(text: str, spans: list[list[int]]) -> Text:
    # Spans count the raw characters, so each piece is cut out before it is made safe.
    result, done = Text(), 0
    for start, end in sorted(spans):
        start = max(start, done)
        result.append("\n".join(lines(text[done:start])))
        result.append("\n".join(lines(text[start:end])), _HIGHLIGHT)
        done = max(start, end)
    return result.append("\n".join(lines(text[done:])))


def download(block: Block, screen: Screen) -> Lines:
    yield Text(f"Wrote {one_line(block.data['path'])}")
