import re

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


@given(seeds, st.sampled_from(["ListViewArray", "LargeListViewArray"]), st.integers(0, 9))
def test_views_may_overlap_and_come_in_any_order(rng, kind, count):
    values, (starts, sizes) = rng.random((12, 2)), rng.integers(0, 6, (2, count))
    rows = pa.FixedSizeListArray.from_arrays(pa.array([0.0, 0, *values.flat]), 2)[1:]
    column = getattr(pa, kind).from_arrays(starts, sizes, rows)
    expected = [values[start:][:size].tolist() for start, size in zip(starts, sizes, strict=True)]
    assert lists_of(sk.from_arrow(column)) == expected


NUMBERS = [(pa.bool_(), True), (pa.uint64(), 2**64 - 1), (pa.int8(), -3), (pa.float64(), 0.1)]
NUMBERS += [(pa.float16(), np.float16(0.5)), (pa.null(), None), (pa.decimal128(3), 1)]
OTHERS = [(pa.string(), "1"), (pa.binary(1), b"1"), (pa.date32(), 1), (pa.duration("s"), 1)]
OTHERS += [(pa.struct({"a": pa.int8()}), {"a": 1})]
OTHERS += [(pa.map_(pa.int8(), pa.int8()), [(1, 1)]), (pa.dictionary("int8", "string"), "1")]
# A number stands for a list of that fixed size.
list_kinds = st.sampled_from([pa.list_, pa.large_list, pa.list_view, pa.large_list_view, 0, 2])


def is_uneven(rows):
    lists = [row for row in rows if isinstance(row, list)]
    return len(set(map(len, lists))) > 1 or (bool(lists) and is_uneven(sum(lists, [])))  # noqa: RUF017


def has_null(value):
    return value is None or (isinstance(value, list) and any(map(has_null, value)))


@given(
    seeds,
    st.sampled_from(NUMBERS * 4 + OTHERS),
    st.lists(list_kinds, max_size=3)
    | st.tuples(list_kinds, st.integers(0, 3))
    | st.tuples(list_kinds, st.integers(1, 3), st.integers(1, 3)),
    st.sampled_from([0, 0.02, 0.2]),
)
def test_any_column_gives_its_lists_or_is_refused(rng, entry, kinds, null_rate):
    def draw(kinds):
        if rng.random() < null_rate:
            return None
        if not kinds:
            return entry[1]
        size = rng.integers(4) if callable(kinds[0]) else kinds[0]
        return [draw(kinds[1:]) for _ in range(size)]

    column_type = entry[0]
    for kind in reversed(kinds):
        column_type = kind(column_type) if callable(kind) else pa.list_(column_type, kind)
    items, (first, cut, stop) = [draw(kinds) for _ in range(9)], np.sort(rng.integers(0, 10, 3))
    whole, items = pa.array(items, column_type), items[first:stop]
    for column in (whole[first:stop], pa.chunked_array([whole[first:cut], whole[cut:stop]])):
        if entry in OTHERS or not kinds:
            with pytest.raises((TypeError, ValueError), match=r"^array"):
                sk.from_arrow(column)
        elif has_null(items) or is_uneven([row for item in items for row in item]):
            with pytest.raises(ValueError, match=r"array\[\d+\] .*(null|width)") as caught:
                sk.from_arrow(column)
            index, *row = map(int, re.findall(r"\d+", str(caught.value)))
            if "null" in str(caught.value):
                assert has_null(items[index][row[0]]) if row else items[index] is None
        else:
            batch = sk.from_arrow(column)
            assert lists_of(batch) == items
            assert any(map(callable, kinds[1:])) or batch.values.shape[1:] == tuple(kinds[1:])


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


def by_dictionary(array):
    backwards = pa.array(range(len(array) - 1, -1, -1), pa.int16())
    return pa.DictionaryArray.from_arrays(backwards, array.take(backwards))


def by_runs(array):
    items = array.to_pylist()
    ends = [i + 1 for i in range(len(items)) if items[i : i + 1] != items[i + 1 : i + 2]]
    return pa.RunEndEncodedArray.from_arrays(ends, array.take([end - 1 for end in ends]))


class Labelled(pa.ExtensionType):
    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, _):
        return cls(storage, "ours")


def by_label(array):
    return Labelled(array.type, "ours").wrap_array(array)


ENCODINGS = [lambda array: array, by_dictionary, by_runs, by_label]


@pytest.mark.parametrize("outer", ENCODINGS)
@pytest.mark.parametrize("inner", [*ENCODINGS, lambda array: by_label(by_dictionary(array))])
@pytest.mark.parametrize(
    "kind",
    [pa.int32(), pa.float16(), pa.decimal128(20, 0), pa.decimal256(40, 2)]
    + ([pa.decimal32(5, 0)] if hasattr(pa, "decimal32") else []),
)
def test_any_encoding_at_any_level(outer, inner, kind):
    def columns(numbers):
        values = inner(pa.array(numbers, pa.float32()).cast(kind))
        lists = pa.ListArray.from_arrays([0, 1, 4, 4, 6], values)
        if outer is by_runs:
            whole = pa.RunEndEncodedArray.from_arrays([1, 2, 3, 4], lists)
        elif outer is by_dictionary:
            whole = pa.DictionaryArray.from_arrays([0, 1, 2, 3], lists)
        else:
            whole = outer(lists)
        return whole[1:], pa.chunked_array([whole[1:2], whole[2:]])

    if inner is by_runs and outer in (by_runs, by_dictionary):
        pytest.skip("Arrow cannot expand lists of runs")
    is_half = kind == pa.float16()
    for column in columns([9, 1, 1, 3, 3, 4]):
        batch = sk.from_arrow(column)
        assert lists_of(batch) == [[1, 1, 3], [], [3, 4]]
        assert batch.values.dtype.kind == ("f" if is_half or getattr(kind, "scale", 0) else "i")
    for column in columns([9, 1, 1, 3, 3, None]):
        with pytest.raises(ValueError, match=r"array\[2\] has a null in row 1"):
            sk.from_arrow(column)


def test_a_dictionary_of_runs_and_a_vast_decimal():
    values = pa.DictionaryArray.from_arrays([2, 0], by_runs(pa.array([4, 4, 7])))
    assert lists_of(sk.from_arrow(pa.ListArray.from_arrays([0, 2], values))) == [[7, 4]]
    with pytest.raises(ValueError, match="cast it to float64"):
        sk.from_arrow(pa.array([[10**20]], pa.list_(pa.decimal128(38))))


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
    ],
)
def test_other_types_are_refused(column, message):
    with pytest.raises(TypeError, match=message):
        sk.from_arrow(column)


def test_rows_of_different_widths_are_named():
    column = pa.array([[[1.0, 2.0]], [], [[3.0, 4.0], [5.0]]])
    with pytest.raises(ValueError, match=r"array\[2\] has a list of width 1 .* 2 in row 1"):
        sk.from_arrow(column)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_tensors_as_rows_and_as_sequences(rng, order):
    values = rng.random((5, 2, 3, 4))
    permutation = [axis - 1 for axis in order[1:]]
    kind = pa.fixed_shape_tensor(pa.float64(), [2, 3, 4], permutation=permutation)
    storage = pa.FixedSizeListArray.from_arrays(values.ravel(), 24)
    tensors = pa.ExtensionArray.from_storage(kind, storage)
    values = values.transpose(order)  # Arrow's logical axis i is physical axis permutation[i]
    lists = pa.ListArray.from_arrays([0, 1, 3, 5], tensors)
    for column in (lists[1:], pa.chunked_array([lists[1:2], lists[2:]])):
        assert lists_of(sk.from_arrow(column)) == [values[1:3].tolist(), values[3:].tolist()]
    for column in (tensors[1:], pa.chunked_array([tensors[1:2], tensors[2:]])):
        assert lists_of(sk.from_arrow(column)) == values[1:].tolist()


@pytest.mark.parametrize("lists", [LISTS, [[[1.0, 2.0], [3.0, 4.0]], [], [[5.0, 6.0]]]])
def test_columns_of_data_frames(lists, tmp_path):
    pd, pl, ak = map(optional, ["pandas", "polars", "awkward"])
    pd.DataFrame({"x": lists}).to_parquet(file := tmp_path / "frame.parquet")
    for column in (
        pd.Series(lists),
        pd.read_parquet(file)["x"],
        pd.read_parquet(file, dtype_backend="pyarrow")["x"],
        pl.read_parquet(file)["x"],
        pa.array(lists),
        pa.chunked_array([lists]),
    ):
        assert lists_of(sk.from_arrow(column)) == lists_of(sk.concat(column)) == lists
    assert lists_of(sk.from_arrow(ak.to_arrow(ak.Array(lists)))) == lists
    with pytest.raises(TypeError, match=r"sequences\[1\] is None"):
        sk.concat(pd.Series([[1], None]))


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
