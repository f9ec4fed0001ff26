"""Traces of one small transformer, trained in ways that agree and in ways that do not."""

import os

import pytest

from stepgate_client import TraceError, compare_traces
from tests.adapters.torch.conftest import Job

SPREAD = {"ddp", "fsdp1", "fsdp2", "tensor_parallel", "summed", "averaged", "unreduced"}


@pytest.fixture(scope="module")
def traced(forker, tmp_path_factory):
    """The folder of a trace of `compared.train(*words)`. Each is made once."""
    made = {}

    def traced(words, steps="0:3"):
        if (words, steps) not in made:
            folder = tmp_path_factory.mktemp("trace")
            variables = {"STEPGATE_TRACE_DIR": str(folder), "STEPGATE_TRACE_STEPS": steps}
            variables["SEED"] = os.environ.get("SEED", "0")
            ranks = 2 if SPREAD.intersection(words.split()) else 1
            job = Job(forker, folder, "compared.train", words.split(), ranks, None, variables)
            try:
                job.finish()
            finally:
                job.end()
            assert "stepgate:" not in (folder / "0.err").read_text()
            made[words, steps] = folder
        return made[words, steps]

    return traced


AGREE = [
    ("", "spelled_out"),
    ("", "renamed"),
    ("", "accumulates"),
    ("", "ddp"),
    ("", "fsdp2"),
    ("", "fsdp1"),
    ("", "tensor_parallel"),
    ("", "averaged"),
    ("", "compiled"),
    ("", "checkpoint"),
    ("", "reentrant"),
    ("", "scaled"),
    ("accumulates", "ddp"),
    ("ddp", "tensor_parallel"),
    ("fsdp2", "ddp accumulates spelled_out"),
    ("padded", "padded accumulates by_count"),
    ("relu sgd clips", "relu sgd clips ddp"),
    ("dropout", "dropout spelled_out"),
    ("bfloat16", "bfloat16 spelled_out"),
    ("bfloat16", "bfloat16 accumulates"),
    ("bfloat16", "bfloat16 tensor_parallel"),
    ("autocast", "autocast spelled_out ddp"),
    ("", "autocast"),
]


@pytest.mark.parametrize(("first", "second"), AGREE)
def test_equivalent_runs_agree(traced, first, second):
    for order in ((first, second), (second, first)):
        comparison = compare_traces(*map(traced, order))

        assert comparison.agree, str(comparison)
        assert comparison.steps == [0, 1, 2]
        assert comparison.tensors > 3 * (100 if "compiled" in second else 250)
        assert not [each for each in comparison.examined.unseen if "ompiled" not in each]


NORM, FEED = "blocks.1.norm2/layer_norm", "blocks.1.feed"
DIFFER = [
    ("", "epsilon", "op", NORM, "norm2", "eps is 1e-05 in A and 1e-06 in B"),
    ("", "epsilon ddp", "op", NORM, "norm2", "eps is"),
    ("", "epsilon tensor_parallel", "op", NORM, "norm2", "eps is"),
    ("", "tanh", "op", f"{FEED}/gelu", "tanh", "approximate is none in A and tanh in B"),
    ("", "tanh fsdp2 spelled_out", "op", f"{FEED}/gelu", "tanh", "approximate"),
    ("", "tanh_by_hand", "op", f"{FEED}/mul_3", "by_hand", "A computes gelu and B computes"),
    ("", "flipped", "op", f"{FEED}/neg_1", "flipped", "A computes gelu"),
    ("", "no_transpose", "op", "blocks.0.attention/reshape", "no_transpose", "A computes transp"),
    ("padded", "padded accumulates", "loss", "cross_entropy", "loss", "mean of means"),
    ("padded", "padded ddp", "loss", "cross_entropy", "loss", "mean of means"),
    ("", "summed", "gradient", "tokens.weight.grad", "all_reduce", "B sums over its 2 ranks"),
    ("", "unreduced", "gradient", "tokens.weight.grad", "backward", "The ops agree"),
    ("", "accumulates undivided", "loss", "loss", "backward", "sums over its 2 micro-batches"),
    ("custom", "custom wrong_backward", "op", f"backward/{FEED}/Doubled", "custom", "differs"),
    ("", "beta", "optimizer_settings", "tokens.weight", "step", "0.9, 0.999 in A and 0.9, 0.95"),
    ("", "clips", "optimizer_settings", "tokens.weight.grad", "backward", "norm 0.1 in B"),
    ("", "frozen", "update", "head.weight", None, "only A"),
    ("", "another_shuffle", "data", "some", None, "A trains on rows"),
    ("", "another_shuffle ddp", "data", "some", None, "A trains on rows"),
    ("", "another_seed", "weights", "tokens.weight", None, "begin with other weights"),
    (
        "dropout",
        "dropout another_noise",
        "random_state",
        "blocks.0.feed/dropout",
        "dropout",
        "already",
    ),
    ("dropout", "dropout ddp", "random_state", "blocks.0.feed/dropout", "dropout", "split"),
    ("", "tanh compiled", "compiled", "compiled", None, "Its ops are not seen"),
    ("bfloat16", "bfloat16 tanh", "op", f"{FEED}/gelu", "tanh", "approximate"),
    ("bfloat16", "bfloat16 flipped accumulates", "op", f"{FEED}/neg_1", "flipped", "gelu"),
    ("bfloat16", "bfloat16 summed", "gradient", "tokens.weight.grad", "all_reduce", "2 ranks"),
    (
        "autocast",
        "autocast no_transpose ddp",
        "op",
        "blocks.0.attention/reshape",
        "no_transpose",
        "",
    ),
]


@pytest.mark.parametrize(("first", "second", "cause", "subject", "label", "words"), DIFFER)
def test_a_fault_is_named_at_its_first_place(
    traced, line, first, second, cause, subject, label, words
):
    comparison = compare_traces(traced(first), traced(second))

    assert comparison.findings, str(comparison)
    (found,) = comparison.findings
    assert (found["step"], found["cause"], found["subject"]) == (0, cause, subject), str(comparison)
    assert words in found["message"], str(comparison)
    if label:
        assert found["runs"][1]["line"] == line(f"compared.{label}"), str(comparison)
    (swapped,) = compare_traces(traced(second), traced(first)).findings
    assert (swapped["step"], swapped["cause"], swapped["module"]) == (0, cause, found["module"])


def test_both_lines_and_the_size_are_given(traced, line):
    (found,) = compare_traces(traced(""), traced("tanh")).findings

    assert [run["line"] for run in found["runs"]] == [line("compared.gelu"), line("compared.tanh")]
    assert (found["kind"], found["phase"], found["module"]) == ("runs_differ", "forward", FEED)
    assert 2e-5 < found["difference"] < 1e-3


def test_labels_that_no_longer_match_their_rows_are_a_fault_of_the_data(traced):
    (found,) = compare_traces(traced(""), traced("labels_rolled")).findings

    assert found["cause"] == "data"


def test_a_weight_that_the_script_rewrites_is_named_in_the_next_step(traced):
    (found,) = compare_traces(traced(""), traced("clamps")).findings

    assert (found["step"], found["cause"], found["subject"]) == (2, "weights", "head.weight")


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_resume_is_lined_up_with_the_unbroken_run(traced, tmp_path, optimizer):
    words = f"{optimizer} at={tmp_path / 'saved.pt'}"
    unbroken = traced(f"{words} saves", "2:6")

    correct = compare_traces(unbroken, traced(f"{words} resumes", ""), exact=True)
    lost = compare_traces(unbroken, traced(f"{words} resumes no_state", ""))

    assert correct.agree and correct.steps == [3, 4, 5], correct
    (found,) = lost.findings
    assert (found["step"], found["cause"]) == (3, "optimizer_state")
    assert "B's optimizer begins with none" in found["message"]
    assert [run["step"] for run in found["runs"]] == [3, 0]


def test_traces_that_begin_after_the_runs_parted_say_so(traced):
    reference = traced("", "4:6")

    assert compare_traces(reference, traced("accumulates", "4:6")).agree
    assert compare_traces(reference, traced("flipped", "4:6")).findings[0]["cause"] == "earlier"


def test_exact_finds_the_first_op_with_other_bits(traced):
    assert compare_traces(traced("dropout"), traced("dropout again"), exact=True).agree

    (found,) = compare_traces(traced(""), traced("spelled_out"), exact=True).findings

    assert (found["step"], found["module"]) == (0, "blocks.0.attention")


def test_exact_names_an_op_that_is_not_deterministic(traced, line):
    runs = traced("unordered"), traced("unordered again")

    (found,) = compare_traces(*runs, exact=True).findings

    assert compare_traces(*runs).agree
    assert (found["cause"], found["line"]) == ("not_deterministic", line("compared.unordered"))


def test_exact_refuses_another_split_of_the_batch(traced):
    with pytest.raises(TraceError, match="Leave --exact out"):
        compare_traces(traced(""), traced("accumulates"), exact=True)


def test_traces_with_no_step_in_common_cannot_be_compared(traced):
    with pytest.raises(TraceError, match="no step in common"):
        compare_traces(traced(""), traced("", "4:6"))
