"""Redirects, and which paths count as typed."""

import pytest

from stepgate_client.api.lines import names_path, split_redirect


@pytest.mark.parametrize(
    ("line", "command", "file"),
    [
        ("lt > out", "lt", "out"),
        ("lt>out", "lt", "out"),
        ("pt w[0:2, 1] -a >w.txt ", "pt w[0:2, 1] -a", "w.txt"),
        ("lt > 'my tensors'", "lt", "my tensors"),
        ("lt > 'a > b'", "lt", "a > b"),
        ("eval a > b > ./out", "eval a > b", "./out"),
        ('ev "`a` > 1" > out.txt', 'ev "`a` > 1"', "out.txt"),
        ("lp -e >1ms > ~/profile", "lp -e >1ms", "~/profile"),
    ],
)
def test_a_redirect_is_split_off(line, command, file):
    assert split_redirect(line) == (command, file)


@pytest.mark.parametrize(
    "line",
    [
        "break x if max > 10",
        "BREAK x if max > inf",
        "b x if max >= limit",
        "until x if max > inf",
        "eval a > b",
        "eval a > dense/kernel",
        "eval a > .5",
        "set w = w > v",
        "lp -e >1ms",
        "list_profile -o >100us",
        "pt w > 0",
        "pt w[w > v]",
        "pt (w > v)",
        "pt `w` > `v`",
        "lt -n 'a>b'",
        "lt -n 'a > b",
        "lt >> out",
        "lt >",
        "lt > two words",
        "> out",
    ],
)
def test_other_uses_of_the_sign_go_to_the_server(line):
    assert split_redirect(line) == (line, None)


@pytest.mark.parametrize(
    ("line", "path", "typed"),
    [
        ("pt w -w w.npy", "w.npy", True),
        ("pt w --write_path=w.npy", "w.npy", True),
        ("pt w -ww.npy", "w.npy", True),
        ("save 'my step'", "my step", True),
        (r"save my\step", r"my\step", True),
        ("pt w -w /tmp/w.npy", "w.npy", False),
        ("pt w -w w.npy", "../w.npy", False),
        ("save", "save", False),
        ("save ''", "", False),
    ],
)
def test_only_whole_arguments_name_a_path(line, path, typed):
    assert names_path(line, path) is typed
