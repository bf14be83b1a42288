import pickle
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import seqkern as sk
from support import ACTIVATIONS, assert_close, assert_same, golden

from_paddle, read = sk.convert.from_paddle, sk.convert.read_paddle_tensor
TYPE_NUMBERS = {"bool": 0, "int32": 2, "int64": 3, "float16": 4, "float32": 5, "float64": 6}


@golden("gru")
def test_from_paddle_matches_paddle(case, rng):
    # An invertible fc, and the rows that it maps to the recorded input.
    width, dtype = case["weight"].shape[1], case["weight"].dtype
    fc_weight = np.linalg.qr(rng.standard_normal((width + 2, width)))[0]
    fc_bias = rng.standard_normal(width)
    x = (case["input"] - fc_bias) @ fc_weight.T
    options = {k: case[k] for k in ("is_reverse", "gate_activation", "activation", "origin_mode")}
    arrays = case["weight"], case.get("bias"), fc_weight.astype(dtype), fc_bias
    y = from_paddle(*arrays, **options)(x, case["offsets"], case.get("h0")).y
    assert y.dtype == dtype
    assert_close(y, case["hidden"])
    numbered = options | {"activation": ACTIVATIONS.index(case["activation"])}
    assert from_paddle(*arrays, **numbered).activation == case["activation"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": np.ones((2, 8))}, "LSTM"),
        ({"fc_weight": np.ones((6, 4))}, r"fc_weight must have shape \(E, 6\), not \(6, 4\)"),
        ({"bias": np.ones((2, 3))}, r"bias must have shape \(1, 6\)"),
        ({"activation": 4}, "activation must be one of"),
        ({"origin_mode": "False"}, "origin_mode must be"),
    ],
)
def test_from_paddle_refusals(change, message):
    arguments = {"weight": np.ones((2, 6)), "bias": None, "fc_weight": np.ones((4, 6))}
    with pytest.raises(ValueError, match=message):
        from_paddle(**arguments | change)


def varint(n):
    return bytes([n]) if n < 128 else bytes([n % 128 + 128]) + varint(n // 128)


def header(shape, type_number=5, levels=()):
    lod = b"".join(struct.pack(f"<{len(level) + 1}Q", 8 * len(level), *level) for level in levels)
    description = bytes([8, type_number]) + b"".join(b"\x10" + varint(n) for n in shape)
    return (
        struct.pack("<IQ", 0, len(levels))
        + lod
        + struct.pack("<Ii", 0, len(description))
        + description
    )


GOOD = header((130, 2), levels=[[0, 100, 130]]) + np.arange(260, dtype="<f4").tobytes()
HEADER_BYTES = len(GOOD) - 4 * 260


@pytest.fixture(scope="module")
def read_bytes(tmp_path_factory):
    path = tmp_path_factory.mktemp("paddle") / "w_0"

    def write_and_read(data):
        path.write_bytes(data)
        tracemalloc.start()
        try:
            return read(path)
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < 1_000_000

    return write_and_read


@pytest.mark.parametrize("dtype", TYPE_NUMBERS)
@pytest.mark.parametrize("shape", [(), (0, 3), (200, 3), (2, 1, 4)])
def test_tensors_are_read(read_bytes, rng, shape, dtype):
    array = rng.integers(0, 100, shape).astype(dtype)
    result = read_bytes(header(shape, TYPE_NUMBERS[dtype], [[0, 2], [0, 1, 5]]) + array.tobytes())
    assert_same(result, array)
    assert result.flags.aligned


def test_every_truncation_is_refused(read_bytes):
    for size in range(len(GOOD)):
        with pytest.raises(ValueError, match="w_0 is not a readable Paddle tensor"):
            read_bytes(GOOD[:size])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (header((2**28,)), "takes 1073741824 bytes, but 0 follow"),
        (header((2**62, 4)), "cut short"),
        (header((2**64 - 1, 1)) + bytes(4), "cut short"),
        (header((2**64 - 1, 0)), "not a readable"),
        (header((1,), 22) + bytes(2), "type number is 22"),
        (struct.pack("<IQ", 0, 2**60) + GOOD, "count of LoD levels"),
        (struct.pack("<IQQ", 0, 1, 2**63) + GOOD, "LoD level's size"),
        (struct.pack("<IQIi", 0, 0, 0, -1) + GOOD, "description's size"),
        (GOOD + GOOD, "several tensors"),
        (pickle.dumps({"w": 1}), "pickle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_corrupt_files_are_refused(read_bytes, data, message):
    with pytest.raises(ValueError, match=message):
        read_bytes(data)


edits = st.tuples(st.integers(0, HEADER_BYTES), st.integers(0, 8), st.binary(max_size=10))


@seed(0)
@settings(max_examples=max(1000, settings().max_examples))
@given(st.lists(edits, min_size=1, max_size=3))
def test_a_damaged_header_gives_an_error_or_the_files_own_data(read_bytes, edits):
    data = bytearray(GOOD)
    for place, removed, inserted in edits:
        data[place : place + removed] = inserted
    try:
        array = read_bytes(data)
    except ValueError as error:
        assert "not a readable Paddle tensor" in str(error)
    else:
        assert data.endswith(array.tobytes())


def test_a_list_of_masked_rows_is_refused():
    with pytest.raises(TypeError, match="fc_weight is or holds a masked array"):
        sk.convert.from_paddle(np.ones((1, 3)), None, [np.ma.ones(3)])
