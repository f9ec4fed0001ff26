import io
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepgate_common.errors import CodecError
from stepgate_common.tensors.arrays import NUMERIC_DTYPES
from stepgate_common.tensors.codec import decode, dtype_name, encode, load_npy, save_npy
from stepgate_protos.v1.tensor_pb2 import TensorChunk, TensorHeader

GRID = np.arange(1, 13).reshape(3, 4) / 8
SAMPLES = [GRID.astype("f4").astype(d) for d in [*NUMERIC_DTYPES.values(), ">f8", ">c8", ">i2"]] + [
    GRID.astype("S"),
    GRID.astype("U"),
    GRID.astype("T"),
    np.array([[b"a\0", b""], [b"\xff", b"b"]], object),
    np.array([["é\0", ""], ["\ud800", "b"]], object),
]
FUZZ = settings(derandomize=True, database=None, deadline=None, max_examples=300)


@pytest.mark.parametrize("grid", SAMPLES, ids=lambda grid: str(grid.dtype))
def test_round_trips(grid):
    for array in (grid, grid.T, grid[::-1, ::2], grid[0, 0, ...], grid[:0]):
        file = io.BytesIO()
        save_npy(file, array)
        assert np.load(io.BytesIO(file.getvalue())).shape == array.shape
        for back in (decode(encode(array, 7)), load_npy(io.BytesIO(file.getvalue()))):
            assert (back.shape, back.tolist()) == (array.shape, array.tolist())
            assert dtype_name(back) == dtype_name(array) or dtype_name(array) == "str"


def test_a_large_strided_array_comes_in_bounded_pieces():
    array = np.arange(600_000.0).reshape(200_000, 3).T
    chunks = list(encode(array))
    assert max(len(chunk.data) for chunk in chunks) == 1 << 20
    assert np.array_equal(decode(chunks), array)


def test_damage_and_limits_are_named():
    chunks = list(encode(GRID, 16))
    huge = TensorChunk(header=TensorHeader(dtype="int8", shape=[8 << 30], byte_count=8 << 30))
    for pieces in ([], chunks[1:], chunks[:-1], chunks * 2, chunks + chunks[1:], [huge]):
        with pytest.raises(CodecError, match="damaged"):
            decode(pieces)
    with pytest.raises(CodecError, match="limit"):
        decode(chunks, max_bytes=8)
    with pytest.raises(CodecError, match="mixes"):
        encode(np.array([b"a", 1], object))


def test_stored_files():
    data = (Path(__file__).parent / "bfloat16-v1.npy").read_bytes()
    array = load_npy(io.BytesIO(data))
    assert (array.dtype, array.tolist()) == (ml_dtypes.bfloat16, [1.5, -np.inf])
    with pytest.raises(CodecError, match="newer"):
        load_npy(io.BytesIO(data.replace(b"STEPGATE\x01", b"STEPGATE\x02")))
    for end in (0, 20, 130, len(data) - 4):
        with pytest.raises(CodecError):
            load_npy(io.BytesIO(data[:end]))


@FUZZ
@given(
    st.sampled_from(["bool", "int16", "bfloat16", "bytes", "str", "object", ""]),
    st.lists(st.sampled_from([-1, 0, 1, 1, 2, 2**62]), max_size=3),
    st.lists(st.binary(max_size=2) | st.just((1).to_bytes(8, "little")), max_size=4),
    st.sampled_from([0, 0, 0, 1, 2**40]),
)
def test_fuzzed_pieces(dtype, shape, parts, lie):
    header = TensorHeader(dtype=dtype, shape=shape, byte_count=sum(map(len, parts)) + lie)
    try:
        array = decode([TensorChunk(header=header), *(TensorChunk(data=part) for part in parts)])
    except CodecError:
        return
    assert list(array.shape) == shape
