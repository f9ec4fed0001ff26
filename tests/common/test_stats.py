import ml_dtypes
import numpy as np
import pytest

from stepgate_common.tensors.stats import has_non_finite, summarise

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("scale", [1.0, 1e300, 1e-300])
def test_agrees_with_numpy_at_any_scale(scale):
    x = np.random.default_rng(0).normal(3, 2, 200_000)
    stats = summarise("x", np.append(x * scale, [np.nan, np.inf, -np.inf, -np.inf]), bins=9)
    found = np.array([stats.min, stats.max, stats.mean, stats.std, stats.norm]) / scale
    assert found == pytest.approx([x.min(), x.max(), x.mean(), x.std(), np.linalg.norm(x)])
    assert (stats.nan, stats.pos_inf, stats.neg_inf, stats.negatives) == (1, 1, 2, (x < 0).sum())
    assert list(stats.histogram) == np.histogram(x, 9)[0].tolist()


@pytest.mark.parametrize(
    "dtype", ["f2", ">f2", "f4", "g", "c8", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
)
@pytest.mark.parametrize("size", [3, 70_000])
def test_non_finite(dtype, size):
    x = np.full(size, 400.0)
    assert has_non_finite(x.astype(dtype)) is False
    x[-1] = np.nan
    assert has_non_finite(x.astype(dtype)) is True
    assert summarise("x", x.astype(dtype)).nan == 1


@pytest.mark.parametrize("array", [np.array(["nan"]), np.array([b"a"], object), np.zeros((0, 2))])
def test_no_numbers(array):
    assert not has_non_finite(array)
    assert not summarise("x", array, bins=3).HasField("min")


def test_fingerprint_sees_bits_and_shape_but_not_layout():
    x = np.arange(6.0).reshape(2, 3)
    arrays = (x, np.asfortranarray(x), x.astype(">f8"), x.ravel(), x + 1e-15)
    prints = [summarise("x", array, fingerprint=True).fingerprint for array in arrays]
    assert (len(set(prints[:3])), len(set(prints))) == (1, 3)
