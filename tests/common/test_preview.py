import ml_dtypes
import numpy as np
import pytest

from stepgate_common.errors import ExpressionError
from stepgate_common.inspection.preview import MAX_LINES, preview
from stepgate_common.tensors.codec import decode
from stepgate_protos.v1.inspect_pb2 import PreviewQuery


@pytest.mark.parametrize("shape", [(), (0, 3), (999,), (50, 50), (9,) * 4, (2,) * 14, (1,) * 40])
@pytest.mark.parametrize("dtype", ["f8", "c8", "?", "U", ml_dtypes.bfloat16])
@pytest.mark.parametrize("width", [0, 20])
def test_any_tensor_fits_a_screen(shape, dtype, width):
    array = np.random.default_rng(0).random(shape).astype(dtype)
    shown = preview("x", array, PreviewQuery(width=width, ranges=[0, 1]))
    assert len(shown.text.splitlines()) <= MAX_LINES
    assert bool(shown.value) == ("..." not in shown.text)


def test_whole_prints_as_numpy_does():
    array = np.arange(-600, 600).reshape(2, 2, 300)
    shown = preview("x", array, PreviewQuery(whole=True))
    assert shown.text.split() == np.array2string(array, separator=", ", threshold=9999).split()
    assert np.array_equal(decode(shown.value), array)
    with pytest.raises(ExpressionError, match="-w FILE"):
        preview("x", np.zeros(200_000), PreviewQuery(whole=True))


def test_highlights():
    shown = preview("x", np.arange(2000), PreviewQuery(ranges=[2, 50, 1999, np.inf]))
    spans = zip(shown.highlights[::2], shown.highlights[1::2], strict=True)
    assert [shown.text[start:end] for start, end in spans] == ["2", "1999"]
    assert shown.in_range == 50


def test_strings_stay_text():
    assert preview("s", np.array(["\x1b[2J"]), PreviewQuery()).text == r"['\x1b[2J']"
