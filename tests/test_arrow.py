import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from support import assert_same, lengths, optional, seeds

pa = optional("pyarrow")
LISTS = [[9], [1, 2, 3], [], [4]]


def lists_of(batch):
    return [sequence.tolist() for sequence in sk.split(*batch)]


@given(
    seeds,
    lengths,
    st.sampled_from([pa.list_, pa.large_list, pa.list_view, pa.large_list_view]),
    st.sampled_from([(), (1,), (3,), (2, 3)]),
    st.sampled_from(["bool", "uint8", "int64", "float32"]),
    st.integers(0, 4),
)
def test_slices_and_chunks(rng, lengths, kind, row_shape, dtype, chunks):
    entry = pa.from_numpy_dtype(np.dtype(dtype))
    for size in reversed(row_shape):
        entry = pa.list_(entry, size)
    sequences = [rng.integers(0, 99, (n, *row_shape)).astype(dtype).tolist() for n in lengths]
    whole = pa.array(sequences, kind(entry))
    cuts = np.sort(rng.integers(0, len(whole) + 1, (chunks, 2)))
    parts = [whole[first:last] for first, last in cuts]
    for column in (*parts, pa.chunked_array(parts, whole.type)):
        batch = sk.from_arrow(column)
        assert (batch.values.dtype, batch.values.shape[1:]) == (dtype, row_shape)
        assert batch.offsets.dtype == np.int64
        assert lists_of(batch) == column.to_pylist()


@pytest.mark.parametrize("kind", [pa.ListArray, pa.LargeListArray])
@pytest.mark.parametrize("row_shape", [(), (3,)])
def test_one_chunk_is_not_copied(rng, kind, row_shape):
    values = rng.standard_normal((6, *row_shape))
    rows = pa.FixedSizeListArray.from_arrays(values.ravel(), 3) if row_shape else values
    array = kind.from_arrays([0, 1, 4, 6], rows)[1:]
    for column in (array, pa.chunked_array([array]), pa.chunked_array([array[:0], array])):
        result = sk.from_arrow(column).values
        assert_same(result, values[1:])
        assert np.shares_memory(result, values)


def test_lists_of_one_length_and_lists_without_a_type():
    for column in (pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2))[1:], pa.array([[], []])):
        assert lists_of(sk.from_arrow(column)) == column.to_pylist()


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (None, r"array\[2\] is null"),
        ([[1, 2], None], r"array\[2\] has a null in row 1"),
        ([[1, 2], [3, None]], r"array\[2\] has a null in row 1"),
    ],
)
def test_nulls_are_refused_unless_sliced_away(last, message):
    column = pa.chunked_array([[[[5, 6]]], [[], last]], pa.list_(pa.list_(pa.int32(), 2)))
    with pytest.raises(ValueError, match=message):
        sk.from_arrow(column)
    assert lists_of(sk.from_arrow(column[:2])) == [[[5, 6]], []]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (LISTS, "use concat"),
        (pa.array([1, 2]), "not of int64"),
        (pa.table({"ids": LISTS}), "one column.*ids"),
        (pa.array([["007"]]), "numbers, not string"),
        (pa.array([[[1.0], [2.0]]]), "may differ in width"),
    ],
)
def test_other_types_are_refused(column, message):
    with pytest.raises(TypeError, match=message):
        sk.from_arrow(column)


def test_awkward_recipe():
    ak = optional("awkward")
    array = ak.Array(LISTS)[[3, 1, 2]]
    assert lists_of(sk.from_arrow(ak.to_arrow(array, extensionarray=False))) == array.tolist()


def test_polars_recipe():
    pl = optional("polars")
    series = pl.concat([pl.Series(LISTS)] * 2, rechunk=False)[1:]
    assert lists_of(sk.from_arrow(series)) == series.to_list()


def test_jagged_tensor_recipe():
    torch = optional("torch")
    padded, starts = torch.arange(24.0).reshape(3, 4, 2), torch.tensor([1, 0, 2])
    with_holes = torch.nested.narrow(padded, 1, starts, 2 - starts % 2, layout=torch.jagged)
    for nested in (with_holes, with_holes.contiguous()):
        packed = nested.contiguous()
        assert lists_of((packed.values(), packed.offsets())) == [
            t.tolist() for t in nested.unbind()
        ]
