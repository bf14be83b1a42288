import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from support import assert_close, assert_same, disguises, floats, golden, seeds, team_of

shapes = st.lists(st.sampled_from([0, 1, 2, 3, 4, 8, 16, 19]), min_size=1, max_size=4).map(tuple)
index_types = st.sampled_from(["i4", "i8", "i1", ">i4"])


def add_at(shape, where, updates):
    result = np.zeros(shape, updates.dtype)
    np.add.at(result, where, updates)
    return result


@golden("gather")
def test_gather_matches_paddle(case):
    assert_same(sk.gather(case["x"], case["index"], case["axis"]), case["out"])
    if "grad_out" in case:
        got = sk.gather_grad(case["grad_out"], case["index"], case["x"].shape, case["axis"])
        assert_close(got, case["grad_x"])


@golden("gather_nd")
def test_gather_nd_matches_paddle(case):
    assert_same(sk.gather_nd(case["x"], case["index"]), case["out"])
    if "grad_out" in case:
        got = sk.gather_nd_grad(case["grad_out"], case["index"], case["x"].shape)
        assert_close(got, case["grad_x"])


@given(seeds, shapes, st.integers(-4, 3), st.integers(0, 30), floats, index_types, st.booleans())
def test_one_axis_matches_numpy(rng, shape, axis, count, dtype, index_type, negative):
    axis = axis % len(shape) - len(shape) * (axis < 0)
    size = shape[axis]
    index = rng.integers(-size * negative, size or 1, count if size else 0).astype(index_type)
    x = rng.standard_normal(shape).astype(dtype)
    expected = np.take(x, index, axis)
    for kind in ("u1", "i2", "c16", "U3", dtype):
        assert_same(sk.gather(abs(x).astype(kind), index, axis), abs(expected).astype(kind))

    grad = rng.standard_normal(expected.shape).astype(dtype)
    where = (slice(None),) * (axis % len(shape)) + (index,)
    dense = add_at(shape, where, grad)
    assert_same(sk.gather_grad(grad, index[:, None], shape, axis), dense)
    if axis % len(shape) == 0:
        rows, values = sk.gather_grad(grad, index, shape, axis, sparse=True)
        assert_same(rows, np.unique(index.astype(np.int64) % max(size, 1)))
        assert_same(values, dense[rows])
    target = x.copy()
    sk.scatter_add(target, index, grad, axis, scale=-0.3)
    np.add.at(x, where, dtype(-0.3) * grad)
    assert_same(target, x)


@given(seeds, shapes.filter(all), st.integers(0, 4), st.sampled_from([(), (0,), (7,), (2, 3)]))
def test_leading_axes_match_numpy(rng, shape, depth, lead):
    sizes = np.array(shape[:depth], np.int64)
    index = rng.integers(-sizes, sizes, (*lead, len(sizes)))
    x = rng.standard_normal(shape)
    where = (np.zeros(lead, int), *np.moveaxis(index, -1, 0))
    expected = np.asarray(x[None][where])
    for held in (x, np.asfortranarray(x)):
        assert_same(sk.gather_nd(held, index.astype(np.int32)), expected)
    grad = rng.standard_normal(expected.shape)
    assert_same(sk.gather_nd_grad(grad, index, shape), add_at((1, *shape), where, grad)[0])


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((90_000,), 0), ((9000, 16), 0), ((700, 130), 0), ((40, 900), 1), ((2, 300, 40), 1)],
)
def test_threads_keep_the_order_of_sums(rng, threads, shape, axis):
    sk.set_num_threads(threads)
    x = rng.standard_normal(shape, np.float32)
    index = (rng.zipf(1.2, 20_000) % (2 * shape[axis]) - shape[axis]).astype(np.int32)
    grad = sk.gather(x, index, axis)
    assert_same(grad, x.take(index, axis))
    grad += rng.standard_normal(grad.shape, np.float32)
    dense = sk.gather_grad(grad, index, shape, axis)
    in_order = add_at(shape, (slice(None),) * axis + (index,), grad)
    uncrowded = np.flatnonzero(np.bincount(index % shape[axis]) < 500)
    assert_same(dense.take(uncrowded, axis), in_order.take(uncrowded, axis))
    assert_close(dense, in_order, 1e-4)
    if axis == 0:
        rows, values = sk.gather_grad(grad, index, shape, sparse=True)
        assert_same(values, dense[rows])


@pytest.mark.parametrize("order", ["random", "sorted", "periodic"])
@pytest.mark.parametrize(("shape", "axis"), [((70_000,), 0), ((5000, 3), 0), ((2, 4097), 1)])
def test_a_million_float32_updates_do_not_drift(rng, order, shape, axis):
    index = rng.choice([0, 7, 2048, 4096, 9], 10**6, p=[0.8, 0.1, 0.05, 0.049, 0.001])
    index = {"random": index, "sorted": np.sort(index), "periodic": np.resize(index, 1024)}[order]
    index = np.resize(index, 10**6)
    grad = np.full(np.empty(shape).take(index, axis).shape, 1e-6, np.float32)
    sums = np.bincount(index, minlength=shape[axis]) * float(grad.flat[0])
    expected = np.broadcast_to(sums[:, None] if len(shape) > axis + 1 else sums, shape)
    dense = sk.gather_grad(grad, index, shape, axis)
    np.testing.assert_allclose(dense, expected, rtol=1e-4)
    if axis == 0:
        assert_same(sk.gather_nd_grad(grad, index[:, None], shape), dense)
        rows, values = sk.gather_grad(grad, index, shape, sparse=True)
        assert_same(values, dense[rows])
    # Each of these updates is too small to change the target alone.
    target = np.full(shape, 100, np.float32)
    sk.scatter_add(target, index, grad, axis, scale=-2)
    np.testing.assert_allclose(target.take(0, axis), 100 - 2 * sums[0], rtol=1e-6)


@pytest.mark.parametrize("threads", [2, 7])
def test_crowded_rows_have_the_same_bits_on_any_team(rng, threads):
    index = rng.zipf(1.3, 100_000) % 3000
    grad = rng.standard_normal((len(index), 40), np.float32)
    sk.set_num_threads(1)
    alone = sk.gather_grad(grad, index, (3000, 40))
    assert_close(alone, add_at((3000, 40), index, grad.astype(float)), 1e-5)
    with team_of(threads):
        assert_same(sk.gather_grad(grad, index, (3000, 40)), alone)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_advice_for_a_matrix_of_indices(rng, axis):
    x, index = rng.random((3, 3)), np.array([[0, 2], [1, 1]])
    assert_same(
        sk.gather(x, index.ravel(), axis).reshape(x.take(index, axis).shape), x.take(index, axis)
    )


@pytest.mark.parametrize("width", [0, 1, 40])
@pytest.mark.parametrize("place", [0, 1023, 1024, 99_999])
def test_a_bad_index_is_found_anywhere(width, place):
    x, index, grad = np.ones((5, width)), np.full(100_000, -5), np.ones((100_000, width))
    index[place] = 5
    pairs = np.stack([index * 0, index], 1).astype(np.int32)  # its row number is in range
    for call in (
        lambda: sk.gather(x, index),
        lambda: sk.gather_grad(grad, index, x.shape),
        lambda: sk.gather_nd(np.stack([x] * 2), pairs),
        lambda: sk.gather_nd_grad(grad, pairs, (2, *x.shape)),
    ):
        with pytest.raises(IndexError, match=rf"index\[{place}(, 1)?\] = 5"):
            call()


@pytest.mark.parametrize("count", [2, 40])
def test_any_memory_layout_gives_the_same_result(rng, count):
    x, index = rng.standard_normal((5, 6)), rng.integers(-5, 5, count)
    for name in disguises(x):
        for axis in (0, 1):
            grad = x.take(index, axis)
            held_x, held_index, held_grad = (disguises(a)[name] for a in (x, index, grad))
            assert_same(sk.gather(held_x, held_index, axis), grad)
            assert_same(
                sk.gather_grad(held_grad, held_index, x.shape, axis),
                sk.gather_grad(grad, index, x.shape, axis),
            )


@given(seeds, st.lists(st.sampled_from([1, 2, 5, 13, 300]), min_size=1, max_size=3), st.data())
def test_views_are_gathered_through_their_strides(rng, shape, data):
    shape = [size if size < 300 or i == np.argmax(shape) else 7 for i, size in enumerate(shape)]
    x = rng.integers(0, 100, (*shape, 4)).astype(rng.choice(["u1", "f4", "f8", "S3"]))
    steps = rng.choice([1, 1, 2, -1], x.ndim)
    x = x[*[slice(None, None, step) for step in steps]].transpose(rng.permutation(x.ndim))
    x = [x, x[..., 0], np.broadcast_to(x, (3, *x.shape))][rng.integers(3)]
    axis, count = rng.integers(x.ndim), data.draw(st.integers(1, 14))
    index = rng.integers(-x.shape[axis], x.shape[axis], count)
    assert_same(sk.gather(x, index, axis), x.take(index, axis))
    tuples = rng.integers(0, x.shape[: axis + 1], (count, axis + 1))
    assert_same(sk.gather_nd(x, tuples), x[*tuples.T])


@given(seeds, st.integers(0, 300))
def test_a_few_rows_of_a_huge_table_are_found_by_sorting(rng, count):
    index, grad = rng.choice(rng.integers(0, 10**9, 40), count), rng.standard_normal(count)
    rows, ranks = np.unique(index, return_inverse=True)
    got = sk.gather_grad(grad, index, (10**9,), sparse=True)
    assert_same(got.rows, rows)
    assert_same(got.values, add_at(len(rows), ranks, grad))


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("count", [1, 9])
def test_byte_swapped_fields_keep_their_values(step, count):
    x = np.array([(i, i / 2) for i in range(6)], ">i4,>f4")[::step]
    assert_same(sk.gather(x, [np.uint64(1), *[0] * count]), x[[1, *[0] * count]].astype("i4,f4"))
    assert_same(sk.sequence_reverse(x, [0, len(x)]), x[::-1].astype("i4,f4"))


def test_past_32_bit_positions():
    # Untouched pages of np.zeros take no memory.
    rows = 2**29 + 5
    table = np.zeros((rows, 4), np.float32)
    for index in (np.array([rows - 1, 3], np.int32), np.array([-1, 3])):
        table[[-1, 3]] = 0
        sk.scatter_add(table, index, [[1, 2, 3, 4], [5, 6, 7, 8]])
        assert table[-1].tolist() == [1, 2, 3, 4]
        assert_same(sk.gather(table, index), table[index])
    assert sk.gather(table.reshape(-1), [4 * rows - 2]).tolist() == [3]
    assert sk.gather_nd(table, np.array([[rows - 1, 3]], np.int32)).tolist() == [4]
    assert sk.gather_grad(table[-1:], [rows - 2], table.shape)[-2].tolist() == [1, 2, 3, 4]


def test_memory_follows_the_rows_touched():
    tracemalloc.start()
    rows, values = sk.gather_grad(np.ones((3, 2)), [10**12, 5, -1], (10**12 + 1, 2), sparse=True)
    picked = sk.gather(np.broadcast_to(7, (10**12, 2)), [10**11])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (rows.tolist(), values.tolist()) == ([5, 10**12], [[1, 1], [2, 2]])
    assert picked.tolist() == [[7, 7]]
    assert peak < 100_000


def test_a_zero_scale_keeps_nan():
    target = np.zeros((1, 600))
    sk.scatter_add(target, [0], np.full((1, 600), np.nan), scale=0)
    assert np.isnan(target).all()


def test_empty_lists():
    assert sk.gather(np.ones((3, 2)), []).shape == (0, 2)
    assert sk.gather(np.ones((3, 2)), sk.concat([[], []]).values).shape == (0, 2)
    assert_same(sk.gather_grad([], [], (3, 2)), np.zeros((3, 2)))
    assert sk.gather_grad([], [], (3, 2), sparse=True).values.shape == (0, 2)


@pytest.mark.parametrize(
    ("index", "axis", "error", "message"),
    [
        ([0, 3], 0, IndexError, r"index\[1\] = 3 is out of range for axis 0 of size 3"),
        ([-3, 0], 1, IndexError, r"index\[0\] = -3 is out of range for axis 1 of size 2"),
        ([0, -(2**63)], 0, IndexError, "out of range"),
        ([0, 2**63 - 1], 0, IndexError, "out of range"),
        ([0, 2**70], 0, IndexError, r"index\[1\] = 1180591620717411303424 is too large"),
        ([-1, 2**63], 0, IndexError, "too large"),
        ([[np.ma.array(0)], [1]], 0, TypeError, "masked"),
        (np.array([0, 2**64 - 1], "u8"), 0, IndexError, "too large"),
        (np.array([0, 2**32 - 1], "u4"), 0, IndexError, "4294967295"),
        ([0.0, 1.0], 0, TypeError, "index must hold integers"),
        ([True, False], 0, TypeError, "not bool"),
        ([[0, 1]], 0, ValueError, r"index\.ravel\(\), and reshape"),
        (1, 0, ValueError, "index must have shape"),
        ([0, 1], 2, np.exceptions.AxisError, "axis 2"),
        ([0, 1], 0.0, TypeError, "axis must be an integer"),
    ],
)
def test_bad_indices_write_nothing(index, axis, error, message):
    target, out = np.zeros((3, 2)), np.zeros((2, 2))
    for call in (
        lambda: sk.gather(target + 1, index, axis, out=out),
        lambda: sk.gather_grad(out, index, (3, 2), axis),
        lambda: sk.scatter_add(target, index, out + 1, axis),
    ):
        with pytest.raises(error, match=message):
            call()
    assert not target.any()
    assert not out.any()


def test_other_bad_arguments():
    x = np.zeros((3, 2))
    for call, error, message in [
        (lambda: sk.gather_nd(x, [[2, 1], [0, 2]]), IndexError, r"index\[1, 1\] = 2 .* axis 1"),
        (lambda: sk.gather_nd(x, [0, 0, 0]), ValueError, "K <= 2"),
        (lambda: sk.gather_nd(x, []), ValueError, "empty list"),
        (lambda: sk.gather(x[:0], [0]), IndexError, "size 0"),
        (lambda: sk.gather(x, [0, 1], out=x[:2]), ValueError, "out overlaps x"),
        (lambda: sk.gather_grad(x, [0], (3, 2)), ValueError, r"grad must have shape \(1, 2\)"),
        (lambda: sk.gather_grad(x, [0, 1], (3, 2), 1, sparse=True), ValueError, "needs axis 0"),
        (lambda: sk.gather_grad(x, [0, 1, 2], (-3, 2)), ValueError, "none negative"),
        (lambda: sk.gather_grad(x, [0, 1, 2], (2**61, 2)), MemoryError, "cannot allocate"),
        (lambda: sk.gather_nd_grad([1], [[0, 0]], (2**40, 2**40)), MemoryError, "cannot index"),
        (lambda: sk.scatter_add(x, [0], x[:1]), ValueError, "target overlaps updates"),
        (lambda: sk.scatter_add(x.T, [0], [[1, 1, 1]]), ValueError, "C-contiguous"),
        (lambda: sk.scatter_add(x.astype(int), [0], [[1, 1]]), TypeError, "float32 or float64"),
        (lambda: sk.scatter_add(x, [0], [[1, 1]], scale=1j), TypeError, "scale must hold real"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("count", [9, 1024, 3000])
@pytest.mark.parametrize("index_type", ["i4", "i8"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_scalars_with_one_negative_index(rng, dtype, index_type, count):
    x, index = rng.random(50).astype(dtype), rng.integers(0, 50, count).astype(index_type)
    assert_same(sk.gather(x, index), x[index])
    index[count // 2] = -50
    assert_same(sk.gather(x, index), x[index])


def test_out_keeps_its_values_if_a_late_index_is_bad():
    index, out = np.zeros(5000, np.int64), np.zeros((5000, 2))
    index[-1] = 3
    with pytest.raises(IndexError, match=r"index\[4999\] = 3"):
        sk.gather(np.ones((3, 2)), index, out=out)
    assert not out.any()


def test_what_is_written_may_not_hold_the_index():
    index = np.zeros(4, np.int64)
    with pytest.raises(ValueError, match="out overlaps index"):
        sk.gather(np.arange(3, dtype=np.int64), index, out=index)
    with pytest.raises(ValueError, match="target overlaps index"):
        sk.scatter_add(index.view(np.float64), index, np.ones(4))
