from itertools import chain, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from support import assert_same, disguises, golden, seeds

DTYPES = ["u1", "i2", "f4", "f8", "c16", "S3", "U5", "M8[s]", "?", "i1,f4"]
long_lengths = st.lists(st.integers(0, 5) | st.integers(0, 300), max_size=40)
row_shapes = st.sampled_from([(), (0,), (1,), (2,), (3,), (5, 2), (16,), (25,), (70,)])


def random_values(rng, shape, dtype):
    return rng.integers(1, 100, shape).astype(dtype)


def check_all_layouts(x, offsets):
    sequences = [x[a:b] for a, b in pairwise(offsets)]
    lengths = np.diff(offsets)
    assert_same(
        sk.sequence_reverse(x, offsets), np.concatenate([x[:0], *(s[::-1] for s in sequences)])
    )

    padded = np.zeros((len(lengths), lengths.max(initial=0), *x.shape[1:]), x.dtype)
    live = np.arange(padded.shape[1]) < lengths[:, None]
    padded[live] = x
    assert_same(sk.pad(x, offsets), padded)
    assert_same(sk.unpad(padded, lengths).values, x)
    assert_same(sk.unpad(padded, lengths).offsets, offsets)

    order = np.argsort(-lengths, kind="stable")
    time_major = sk.to_time_major(x, offsets)
    assert_same(time_major.order, order)
    assert_same(time_major.step_offsets, np.cumsum([0, *live.sum(axis=0)]))
    assert_same(time_major.values, padded[order].swapaxes(0, 1)[live[order].T])
    assert_same(sk.from_time_major(time_major.values, offsets), x)

    if sequences:
        assert_same(sk.concat(sequences).values, x)
        assert_same(sk.concat(sequences).offsets, offsets)
    for got, expected in zip(sk.split(x, offsets), sequences, strict=True):
        assert_same(got, expected)


@given(seeds, long_lengths, row_shapes, st.sampled_from(DTYPES))
def test_layouts_match_numpy(rng, lengths, row_shape, dtype):
    x = random_values(rng, (sum(lengths), *row_shape), dtype)
    check_all_layouts(x, np.cumsum([0, *lengths]))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("dtype", "row_shape"), [("u1", ()), ("i2", ()), ("f4", ()), ("f8", (9,))])
def test_large_batches_split_across_threads(rng, threads, dtype, row_shape):
    sk.set_num_threads(threads)
    many = rng.integers(0, 70, 30_000 // (1 + len(row_shape) * 9))
    for lengths in (many, [5, 0, 400_000 if row_shape == () else 70_000, 300]):
        x = random_values(rng, (sum(lengths), *row_shape), dtype)
        check_all_layouts(x, np.cumsum([0, *lengths]))


@golden("sequence_reverse")
def test_sequence_reverse_matches_paddle(case):
    assert_same(sk.sequence_reverse(case["x"], case["offsets"]), case["out"])
    if "grad_out" in case:
        assert_same(sk.sequence_reverse(case["grad_out"], case["offsets"]), case["grad_x"])


@golden("search_grnn")
def test_time_major_matches_paddle(case):
    values, step_offsets, order = sk.to_time_major(case["x"], case["offsets"])
    assert_same(values, case["layout_input"])
    assert_same(step_offsets, case["layout_offsets"])
    assert order.tolist() == case["idx_sorted_by_width"].tolist()


def test_any_memory_layout_gives_the_same_result(rng):
    x, offsets = random_values(rng, (40, 3), "f4"), np.array([0, 35, 35, 40])
    for call in (sk.sequence_reverse, sk.pad, sk.from_time_major):
        for held in disguises(x).values():
            assert_same(call(held, offsets), call(x, offsets))
        for held in (*disguises(offsets).values(), *map(offsets.astype, "bBhHiILQ")):
            assert_same(call(x, held), call(x, offsets))


@given(st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=5), max_size=6))
def test_lists_of_ids_are_joined(lists):
    values, offsets = sk.concat([[7], *lists])
    assert_same(values, np.array([7, *chain(*lists)], np.int64))
    assert np.diff(offsets).tolist() == [1, *map(len, lists)]


@pytest.mark.parametrize("odd", [[0.5], [True], (3,), [], np.ones(2, "f4"), np.ones(4, "i8")[::2]])
def test_one_sequence_of_another_kind_is_joined_as_numpy_would(odd):
    for usual in ([1, 2], np.array([1, 2])):
        expected = np.concatenate([usual, odd, usual] if len(odd) else [usual, usual])
        assert_same(sk.concat([usual, odd, usual]).values, expected)
    assert_same(sk.concat([[2**63], [2**64 - 1]]).values, np.array([2**63, 2**64 - 1], "u8"))


@pytest.mark.parametrize("fill", [0, 3])
def test_a_result_large_enough_for_fresh_pages_is_padded(fill):
    padded = sk.pad(np.ones(100_099, "f4"), [0, *range(100_000, 100_100)], fill)
    assert padded.nbytes > 2**25
    assert (padded[0] == 1).all() and (padded[1:, 0] == 1).all() and (padded[1:, 1:] == fill).all()


def test_split_gives_views():
    x = np.arange(12).reshape(6, 2)[:, ::-1]
    assert all(np.shares_memory(part, x) for part in sk.split(x, [0, 2, 6]))


def test_empty_lists_take_the_type_and_shape_of_the_others():
    assert_same(sk.concat([[], np.ones((2, 3), "i2"), []]).values, np.ones((2, 3), "i2"))
    assert_same(sk.concat([[], np.ones((0, 3), "i2")]).values, np.ones((0, 3), "i2"))
    assert_same(sk.concat([np.array([]), [1, 2]]).values, np.array([1, 2]))
    assert sk.concat(iter([["a"], [], ["bc"]])).values.tolist() == ["a", "bc"]
    assert sk.concat([]).offsets.tolist() == [0]
    assert sk.concat([[], []]).offsets.tolist() == [0, 0, 0]
    assert sk.offsets_from_lengths([]).tolist() == [0]
    assert sk.unpad([], []).offsets.tolist() == [0]


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        ("i1", -1),
        ("u1", 255),
        ("f4", np.nan),
        ("f4", -0.0),
        ("f4", 0.1),
        ("U3", "pad"),
        ("?", True),
    ],
)
def test_pad_fills(dtype, fill):
    expected = np.full((2, 3000), fill, dtype)
    expected[0] = expected[1, 0] = 1
    assert_same(sk.pad(np.ones(3001, dtype), [0, 3000, 3001], fill), expected)


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        ("u1", -1),
        ("i1", 300),
        ("i8", 0.5),
        ("i8", np.nan),
        ("f4", 1e300),
        ("f4", 1j),
        ("U2", "pad"),
    ],
)
def test_pad_refuses_a_fill_that_would_change(dtype, fill):
    with pytest.raises(ValueError, match="does not fit"):
        sk.pad(np.ones(3, dtype), [0, 2, 3], fill)


@pytest.mark.parametrize(
    "call", [sk.split, sk.pad, sk.sequence_reverse, sk.to_time_major, sk.from_time_major]
)
@pytest.mark.parametrize(
    ("offsets", "error", "message"),
    [
        ([], ValueError, r"shape \(sequences \+ 1,\)"),
        ([[0, 4]], ValueError, r"not \(1, 2\)"),
        ([1, 4], ValueError, r"offsets\[0\] = 1"),
        ([0, 3, 2, 4], ValueError, r"offsets\[2\] = 2 follows 3"),
        ([0, 2**62, 4], ValueError, "must not fall"),
        ([0, 5], ValueError, r"= 4, but offsets\[1\] = 5"),
        ([0, 3], ValueError, r"= 4, but offsets\[1\] = 3"),
        (np.array([0, 2**64 - 1], "u8"), ValueError, "too large"),
        ([0, 1.5, 3], TypeError, r"offsets must hold integers, but offsets\[1\] = 1.5"),
        ([False, True], TypeError, "not bool"),
        (np.ma.array([0, 4]), TypeError, "masked"),
    ],
)
def test_bad_offsets(call, offsets, error, message):
    with pytest.raises(error, match=message):
        call(np.zeros(4), offsets)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sk.offsets_from_lengths([2, -1]), ValueError, r"lengths\[1\] = -1 is negative"),
        (lambda: sk.offsets_from_lengths([2**62] * 2), ValueError, "past 64 bits"),
        (lambda: sk.unpad(np.zeros((2, 3)), [1, 4]), ValueError, r"lengths\[1\] = 4 exceeds"),
        (lambda: sk.unpad(np.zeros((2, 3)), [1]), ValueError, "1 entries"),
        (lambda: sk.unpad(np.zeros(2), [1, 1]), ValueError, "padded must have shape"),
        (lambda: sk.concat([[[1, 2]], [[3]]]), ValueError, r"sequences\[1\] has rows of shape"),
        (lambda: sk.concat(sk.concat([[1], [2]])), TypeError, "sequences is a whole Ragged"),
        (lambda: sk.concat([[1], 2]), ValueError, r"sequences\[1\] must have an axis"),
        (lambda: sk.concat([[1], ["a"]]), TypeError, r"sequences\[1\] has dtype"),
        (lambda: sk.concat([[1], np.ones(1, "u8")]), TypeError, "mix uint64"),
        (lambda: sk.concat([np.ma.array([1])]), TypeError, "masked"),
        (lambda: sk.pad([np.ma.array([1])], [0, 1]), TypeError, "masked"),
        (lambda: sk.pad([None], [0, 1]), TypeError, "Python objects"),
        (lambda: sk.pad([[1], [2, 3]], [0, 2]), ValueError, "values is not one rectangular"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_out_is_written_or_refused():
    x = np.arange(4.0)
    out = np.zeros(4)
    assert sk.sequence_reverse(x, [0, 4], out=out) is out
    assert out.tolist() == [3, 2, 1, 0]
    for bad, error, message in [
        (np.zeros(5), ValueError, "shape"),
        (np.zeros(4, "f4"), TypeError, "dtype"),
        (np.zeros(8)[::2], ValueError, "C-contiguous"),
        (disguises(out)["read-only"], ValueError, "read-only"),
        ([0.0] * 4, TypeError, "NumPy array"),
        (x, ValueError, "overlaps x"),
    ]:
        for source in (x, x[::-1]):
            with pytest.raises(error, match=message):
                sk.sequence_reverse(source, [0, 4], out=bad)
    assert x.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("shape", [(70,), (2, 40)])
@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
def test_wide_rows_in_any_memory_layout(rng, dtype, shape):
    for x in disguises(random_values(rng, (9, *shape), dtype)).values():
        plain, offsets = np.array(x, dtype, order="C"), [0, 2, 2, 9]
        assert_same(sk.sequence_reverse(x, offsets), sk.sequence_reverse(plain, offsets))
        assert_same(sk.pad(x, offsets, 7), sk.pad(plain, offsets, 7))
        assert_same(sk.to_time_major(x, offsets).values, sk.to_time_major(plain, offsets).values)
        assert_same(sk.from_time_major(x, offsets), sk.from_time_major(plain, offsets))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_many_very_short_sequences_of_scalars(rng, dtype):
    offsets = sk.offsets_from_lengths(
        rng.choice([0, 1, 2, 5, 11], 300, p=[0.2, 0.4, 0.2, 0.1, 0.1])
    )
    check_all_layouts(random_values(rng, offsets[-1], dtype), offsets)
