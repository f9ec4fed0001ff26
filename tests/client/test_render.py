"""Each kind of block, as text and as HTML."""

import json
import re
from html.parser import HTMLParser

import pytest
from rich.cells import cell_len

from stepgate_client.api.blocks import Block
from stepgate_client.render.layouts import Screen
from stepgate_client.render.notebook import render_html
from stepgate_client.render.terminal import render

HOSTILE = "\x1b]0;x\x07\x9b\r\u202e[bold]<script>"


def samples(word):
    """One block of each kind, with `word` wherever a server's text may stand."""
    stats = {"name": word, "summary": word}
    finding = dict.fromkeys(
        ["kind", "phase", "subject", "op", "file", "source", "message", "evidence", "fix"], word
    ) | {"rank": 0, "step": 0, "line": 3, "inputs": [stats], "consequences": [word]}
    frame = {"file": word, "line": 3, "function": word, "text": word}
    finding["stacks"] = [{"ranks": [0], "process": word, "calling": word, "frames": [frame]}]
    line = {"line": 1, "text": word, "notes": [word], "marked": True}
    data = {
        "text": f"{word}\n{word}",
        "record": {word: word, "list": [word], "object": {word: word}},
        "table": [{word: word, "more": word, "n": 1, "bad": True}],
        "tree": [{"depth": depth, "name": word, "detail": word} for depth in (0, 1)],
        "tensor": {"name": word, "text": word, "highlights": [[0, 2]], "stats": stats},
        "series": [{"name": word, "steps": [1, 2, 3], "values": [1e30, 2.0, "nan"]}],
        "histogram": {"name": word, "edges": [0, 1, 2], "counts": [3, 0]},
        "source": {"file": word, "lines": [line]},
        "findings": [finding],
        "stop": {"state": "held", "where": word, "detail": word, "source": word, "line": 3},
        "download": {"path": word},
        "unspecified": {word: word},
    }
    columns = {"record": tuple(data["record"])}
    return [Block(k, k, value, columns=columns.get(k, ())) for k, value in data.items()] + [
        Block("titled", "table", [], word)
    ]


def show(kind, data, *, columns=(), screen=None):
    return render([Block("key", kind, data, columns=columns)], screen or Screen()).splitlines()


@pytest.mark.parametrize("block", samples(HOSTILE), ids=lambda block: block.key)
@pytest.mark.parametrize("screen", [Screen(), Screen(200, color=True)])
def test_the_servers_text_stays_text(block, screen):
    text = re.sub(r"\x1b\[[\d;]*m", "", render([block], screen))
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", text)
    assert "[bold]<script>" in text
    assert block.kind == "unspecified" or not text.startswith(("{", "[\n")), "fell back to JSON"


@pytest.mark.parametrize("block", samples(HOSTILE), ids=lambda block: block.key)
def test_the_servers_text_makes_no_html(block):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    html = render_html([block])
    parser.feed(html)
    assert "script" not in tags
    assert "&lt;script&gt;" in html
    expected = {"table": "table", "record": "table", "series": "polyline", "histogram": "rect"}
    assert expected.get(block.kind, "pre") in tags


@pytest.mark.parametrize("width", [20, 40, 60])
@pytest.mark.parametrize("block", samples("層/a_long_name " * 5), ids=lambda block: block.key)
def test_nothing_overflows_a_narrow_window(block, width):
    text = render([block], Screen(width))
    assert "\x1b" not in text and "…" not in text
    assert max(map(cell_len, text.splitlines())) <= width


@pytest.mark.parametrize("kind", ["table", "tree", "tensor", "series", "findings", "stop"])
def test_data_of_the_wrong_form_is_shown_as_json(kind):
    assert json.loads("".join(show(kind, [1, 2]))) == [1, 2]


def test_a_table_aligns_numbers_and_marks_bad_rows():
    rows = [
        {"name": "w", "shape": [2, -1], "max": 0.123456789, "hidden": 1},
        {"name": "loss", "shape": [], "max": None, "bad": True},
    ]
    assert show("table", rows, columns=("name", "shape", "max")) == [
        "   name  shape        max",
        "   w     [2, ?]  0.123457",
        "!  loss  []             -",
    ]


def test_a_long_table_keeps_a_line_for_each_row_and_its_names_whole():
    rows = [{"name": "n" * (70 if row == 7 else 5), "value": "word " * 30} for row in range(20)]
    shown = show("table", rows, screen=Screen(80))
    assert len(shown) == 21 and max(map(len, shown)) == 80
    assert shown[1].index("word") == 68 and shown[8].startswith("n" * 70 + "  word")


def test_a_record_with_no_columns_is_for_json_alone():
    assert show("record", {"total": 3}) == []


def test_a_tree_joins_siblings():
    nodes = [{"depth": d, "name": n, "bad": n == "c"} for d, n in enumerate("abc")]
    nodes += [{"depth": 1, "name": "d", "detail": "= 1"}, {"depth": 2, "name": "e"}]
    assert show("tree", nodes) == ["a", "├ b", "│ └ c !", "└ d  = 1", "  └ e"]


def test_highlights_show_without_colour():
    tensor = {"name": "w", "dtype": "int8", "shape": [2, 2], "text": "[[ 1 20]\n [ 3  4]]"}
    assert show("tensor", tensor | {"highlights": [[5, 7]]}) == [
        "w  int8 [2, 2]",
        "[[ 1 20]",
        "     ^^",
        " [ 3  4]]",
    ]


def test_a_plot_names_the_values_that_it_cannot_draw():
    series = {"name": "loss", "steps": [0, 1, 2, 3], "values": [2.0, 1.0, "inf", "nan"]}
    assert show("series", [series])[-1] == (
        "* loss  1 at step 1  ! inf at step 2, and not finite at 1 more"
    )
    only_nan = show("series", [{"name": "loss", "steps": [4], "values": ["nan"]}])
    assert only_nan[1].startswith("NaN/Inf┤") and "!" in only_nan[1]
    assert only_nan[-1].endswith("nan at step 4")


def test_a_finding_is_compact_and_may_lack_anything():
    finding = {
        "kind": "non_finite",
        "rank": 0,
        "step": 37,
        "phase": "forward",
        "subject": "loss/Log:0",
        "op": "loss/Log",
        "file": "train.py",
        "line": 28,
        "source": "    y = tf.log(p)",
        "message": "1 of 96 inputs is 0",
        "evidence": "replayed",
        "inputs": [{"name": "p:0", "summary": "float32 [32, 3]"}],
        "path": ["loss/Log", "loss/Mean"],
        "consequences": [f"rank {rank} got a NaN" for rank in range(1, 7)],
        "fix": "Clip it.",
    }
    assert show("findings", [finding]) == [
        "non_finite  rank 0 · step 37 · forward · loss/Log:0  [replayed]",
        "  at     train.py:28  y = tf.log(p)",
        "  cause  1 of 96 inputs is 0",
        "  input  p:0  float32 [32, 3]",
        "  then   rank 1 got a NaN",
        "         rank 2 got a NaN",
        "         rank 3 got a NaN",
        "         rank 4 got a NaN",
        "         and 2 more",
        "  fix    Clip it.",
    ]
    assert show("findings", [dict.fromkeys(finding) | {"kind": "hang"}]) == ["hang"]


def test_a_finding_in_an_installed_package_is_placed_within_the_package():
    finding = {"kind": "hang", "file": "/env/lib/python3.11/site-packages/lab/train.py", "line": 3}
    assert show("findings", [finding])[1].split() == ["at", "lab/train.py:3"]


def test_a_findings_stacks_are_brief_in_a_terminal_and_whole_in_a_page():
    frames = [{"file": "t.py", "line": n, "function": "f", "text": f"call{n}()"} for n in range(5)]
    stack = {"ranks": [0, 1, 2, 5], "process": "", "calling": "dist.barrier", "frames": frames}
    blocks = [Block("findings", "findings", [{"kind": "hang", "stacks": [stack]}])]
    assert render(blocks).splitlines()[1:] == [
        "  stack  ranks 0-2, 5 · in dist.barrier",
        "           t.py:0 f  call0()",
        "           t.py:1 f  call1()",
        "           t.py:2 f  call2()",
        "           and 2 more",
    ]
    assert "call4()" in render_html(blocks)
