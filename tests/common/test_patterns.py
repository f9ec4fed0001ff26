import pytest

from stepgate_common.errors import ExpressionError
from stepgate_common.language.patterns import compile_glob, compile_regex, near_names


def test_globs():
    assert compile_glob("l[0]/*:?")("l[0]/a/b:0")
    assert not compile_glob("l[0]")("l0")
    assert not compile_glob("*a" * 100 + "b")("a" * 1000)


def test_a_regex_searches():
    assert list(map(compile_regex(r"ker.*\d$"), ["a/kernel:0", "bias:0"])) == [True, False]


@pytest.mark.parametrize("text", ["(", "*a", "(a{999}){999}", "(?R)", "a" * 2000, "(a|aa)+$"])
def test_a_bad_or_costly_regex_is_refused(text):
    with pytest.raises(ExpressionError):
        compile_regex(text)("a" * 80 + "b")


def test_near_names():
    names = [f"layer_{i}/MatMul:0" for i in range(5000)] + ["out/Softmax:0", "loss:0"]
    assert near_names("sofmax", names)[0] == "out/Softmax:0"
    assert near_names("LOS", names)[0] == "loss:0"
    assert near_names("layer_4321/matmull", names)[0] == "layer_4321/MatMul:0"
    assert near_names("rnu", ["step", "run"]) == ["run"]
    assert near_names("zzzz", names) == []
