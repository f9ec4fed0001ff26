"""Reading values runs none of the script's code, and is bounded whatever they are."""

import collections
import enum
import importlib
import sys
import types
import warnings

import numpy as np
import pytest
import torch

from stepgate.adapters.torch.script import TorchArrays
from stepgate.agent.script import describing, libraries, statements
from stepgate.agent.script.describing import Description
from stepgate.agent.script.expressions import FrameReader, Readable
from stepgate_common.errors import StepgateError
from stepgate_common.language.python import parse_python

RAN = []


def noting(name, result=None):
    def method(*arguments, **options):
        RAN.append(name)
        return result

    return method


SPECIAL = "repr str len iter getitem getattr eq bool contains index float format".split()  # noqa: SIM905
TRAPS = {f"__{name}__": noting(name) for name in SPECIAL} | {"__hash__": lambda self: 1}
TRAPS |= {"size": property(noting("property")), "__class__": property(noting("class", int))}
Meta = type(
    "Meta",
    (type,),
    {"__name__": property(noting("name")), "__eq__": noting("meta"), "__hash__": type.__hash__},
)
Trap = Meta("Trap", (), TRAPS)
Point = collections.namedtuple("Point", "x y")
Mode = enum.Enum("Mode", "TRAIN TEST")


class Slotted:
    __slots__ = ("empty", "full")


class Attributes(dict):
    __getattr__ = noting("attributes")


class Watched(torch.Tensor):
    __torch_function__ = classmethod(noting("torch function"))


@pytest.fixture(autouse=True)
def torch_is_known(monkeypatch):
    monkeypatch.setattr(libraries, "LIBRARIES", [*libraries.LIBRARIES, TorchArrays()])


def variables():
    trap, slotted = Trap(), Slotted()
    trap.stored = slotted.full = 5
    counts = collections.defaultdict(noting("missing"), a=1)
    model = torch.nn.Sequential(torch.nn.Linear(2, 3))
    return {
        **{"trap": trap, "slotted": slotted, "counts": counts, "model": model},
        **{base.__name__ + "_": type("Sub", (base,), TRAPS)() for base in (list, dict, str, int)},
        "point": Point(1, 2),
        "mode": Mode.TRAIN,
        "Mode": Mode,
        "dotted": Attributes(rate=0.5),
        "wrapped": collections.UserDict(ids=[7, 8, 9]),
        "state": {model[0].bias: {"step": 3}},
        "x": torch.arange(6.0).reshape(2, 3).requires_grad_() * 1,
        "watched": torch.Tensor._make_subclass(Watched, torch.ones(2)),
        "array": np.arange(4),
        "sparse": torch.sparse_coo_tensor([[0], [0]], [1.0], (10**6, 10**6), check_invariants=True),
        "wide": torch.zeros(1).expand(2, 2**20),
        "many": np.zeros(2**20, int),
        "empty": torch.empty(2, device="meta"),
    }


def shown(expression, space=None, readable=Readable.ALL, levels=3):
    code = sys._getframe().f_code
    frame = types.SimpleNamespace(f_locals=space or variables(), f_globals={}, f_code=code)
    description = Description(readable)
    RAN.clear()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            description.add(
                "", FrameReader(frame, readable).value(parse_python(expression)), levels
            )
    finally:
        assert RAN == []
    return description.lines


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("trap", "Trap"),
        ("trap.stored + slotted.full", "10"),
        ("[list_, dict_, str_, int_]", "[empty Sub, empty Sub, '', 0]"),
        ("len(list_)", "0"),
        ("point.y * dotted.rate", "1.0"),
        ("wrapped['ids'][1:]", "[8, 9]"),
        ("wrapped.keys()", "['ids']"),
        ("mode == Mode.TRAIN and 'a' in counts and 2 not in (1, 3)", "True"),
        ("mode", "Mode.TRAIN"),
        ("model[0].weight.shape", "(3, 2)"),
        ("state[model[0].bias]['step']", "3"),
        ("x[1, -1].item()", "5.0"),
        ("x[:, ::-1][0, [0]]", "float32[1] 2"),
        ("x.grad", "None"),
        ("(x > 2).sum()", "3"),
        ("isnan(x).any() or array[array[1]] == 1", "True"),
        ("watched[0]", "float32[] 1"),
        ("empty", "float32[2] · meta"),
        ("9 ** 9 ** 9 ** 9", "inf"),
    ],
)
def test_a_value_is_read(expression, words):
    assert shown(expression)[0].value == words


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "maker", ["omegaconf.DictConfig", "ml_collections.ConfigDict", "flax.core.FrozenDict"]
)
def test_a_librarys_config_is_read_as_what_it_holds(maker):
    module, name = maker.rsplit(".", 1)
    make = getattr(importlib.import_module(module), name)
    space = {"cfg": make({"optim": {"rate": 0.5, "betas": [0.9, 0.99]}})}
    assert shown("cfg['optim']['betas'][1]", space)[0].value == "0.99"
    assert name == "FrozenDict" or shown("cfg.optim.rate * 2", space)[0].value == "1.0"
    assert "0.5" in [line.value for line in shown("cfg", space)]


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("trap.size", "is a property"),
        ("sparse[0]", "it is sparse"),
        ("wide[many]", "could copy over"),
        ("trap.other", "only `py` runs"),
        ("trap[0]", "__getitem__"),
        ("list_[0]", "__getitem__"),
        ("trap == 1", "may run its code"),
        ("not trap", "may run its code"),
        ("array[trap]", "may run its code"),
        ("len(trap)", "may run its code"),
        ("counts['b']", "no such key"),
        ("slotted.empty", "stores no"),
        ("x[7]", "out of bounds"),
        ("x[[7]]", "out of bounds"),
        ("1 / 0", "division by zero"),
        ("'a' * 10", "numbers and tensors"),
        ("model(x)", "only `py` runs"),
        ("[y for y in x]", "`py` runs any"),
        ("(y := 1)", "`py` runs any"),
        ("-" * 900 + "1", "nests"),
        ("x[", "no Python expression"),
    ],
)
def test_what_would_run_code_or_fails_is_refused(expression, words):
    with pytest.raises(StepgateError, match=words):
        shown(expression)


def test_a_running_ranks_tensors_are_not_read():
    assert "rank is running" in shown("x", readable=Readable.NONE)[0].value
    with pytest.raises(StepgateError, match="rank is running"):
        shown("x[0]", readable=Readable.NONE)


def test_a_huge_or_cyclic_value_takes_a_bounded_number_of_lines():
    ring = {"text": "\ud800" * 10**7, "number": 10**10000, "many": list(range(10**6))}
    ring["ring"] = ring
    wide = [0] * 100
    for _ in range(12):
        wide = [wide] * 100

    lines = shown("ring", {"ring": ring})

    assert [line.value[-25:] for line in lines if line.depth == 1][1:] == [
        "an int of 33,220 bits",
        "list of 1,000,000",
        "dict, which holds itself",
    ]
    assert len(lines) < 40 and lines[1].value.endswith("(10,000,000 in all)")
    assert len(shown("wide", {"wide": wide}, levels=10)) <= describing.MAX_LINES + 11


@pytest.mark.parametrize("holder", [list, tuple, set, dict.fromkeys, lambda ids: {"ids": ids}])
def test_values_that_differ_only_where_they_are_not_shown_are_told_apart(holder):
    def fingerprint(last):
        description = Description(Readable.ALL, exact=True)
        description.add("", holder([*range(500), last]), 1, whole=True)
        return description.fingerprint

    assert fingerprint(600) == fingerprint(600) != fingerprint(601)


def test_a_set_is_shown_in_an_order_that_every_process_shares():
    names = [f"layer{number:03}" for number in range(90)]
    description = Description(Readable.ALL)
    description.add("", {*names, 10, 9}, 1)
    assert [line.value for line in description.lines[1:]] == ["9", "10", *map(repr, names)]


def test_a_statement_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(statements, "SECONDS", 0.05)

    with pytest.raises(StepgateError, match="was stopped"):
        statements.run_statement("while True: pass", sys._getframe())


@pytest.mark.parametrize(
    ("value", "words"),
    [(list(range(12)), str(list(range(12)))), (np.array([[1, 2], [3, 4]]), "[[1, 2], [3, 4]]")],
)
def test_a_few_numbers_that_are_asked_for_by_name_are_shown_on_one_line(value, words):
    description = Description(Readable.ALL)
    description.add("", value, 3, whole=True)
    (line,) = description.lines
    assert line.value.endswith(words)
