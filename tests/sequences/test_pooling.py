import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from reference import sequences as reference
from seqkern._base.parallel import take_counts
from support import assert_close, assert_same, floats, lengths, optional, seeds, widths

MODES = ["sum", "mean", "max"]
# Past a band of rows, and past a piece.
any_lengths = lengths | st.lists(st.sampled_from([0, 1, 63, 64, 65, 1025, 4096, 9000]), max_size=4)
kinds = st.sampled_from([*MODES, "weighted"])


def draw(rng, lengths, width, dtype, kind, bag):
    offsets = np.cumsum([0, *lengths])
    # Few different values, so that maxima tie.
    values = rng.integers(-40, 40, (30 if bag else offsets[-1], width)).astype(dtype) / 7
    options = {"mode": "sum" if kind == "weighted" else kind}
    options["weights"] = rng.normal(size=offsets[-1]).astype(dtype) if kind == "weighted" else None
    options["index"] = rng.integers(0, 30, offsets[-1]) if bag else None
    return values, offsets, options


@given(seeds, any_lengths, widths, floats, kinds, st.booleans())
def test_pooling_and_its_gradients(rng, lengths, width, dtype, kind, bag):
    values, offsets, options = draw(rng, lengths, width, dtype, kind, bag)
    pooled = sk.sequence_pool(values, offsets, **options)
    assert pooled.dtype == dtype
    assert_close(pooled, reference.pool(values, offsets, **options))
    grad = rng.normal(size=pooled.shape).astype(dtype)
    got = sk.sequence_pool_grad(grad, values, offsets, **options)
    expected = reference.pool_grad(grad, values, offsets, **options)
    assert_close(got.values, expected[0])
    if kind == "weighted":
        assert_close(got.weights, expected[1])
    else:
        assert got.weights is None
    if bag:
        sparse = sk.sequence_pool_grad(grad, values, offsets, **options, sparse=True).values
        assert_same(sparse.rows, np.unique(options["index"]))
        assert_same(sparse.values, got.values[sparse.rows])


@given(seeds, any_lengths, widths, floats, st.sampled_from([1, 1000]))
def test_softmax_and_its_gradient(rng, lengths, width, dtype, scale):
    offsets = np.cumsum([0, *lengths])
    scores, grad = rng.normal(size=(2, offsets[-1], width)).astype(dtype)
    probs = sk.sequence_softmax(scores * scale, offsets)
    assert probs.dtype == dtype
    expected = reference.softmax(scores * scale, offsets)
    np.testing.assert_allclose(probs, expected, 1e-5 if dtype == np.float32 else 1e-12, 1e-30)
    got = sk.sequence_softmax_grad(grad, probs, offsets)
    assert_close(got, reference.softmax_grad(grad, probs, offsets))


@pytest.mark.parametrize("width", [80, 90, 112, 128, 129, 1025, 4097, 8200])
def test_rows_wider_than_the_columns_in_hand(rng, width):
    x, offsets, index = (
        rng.standard_normal((70, width), np.float32),
        [0, 3, 70],
        np.arange(70)[::-1],
    )
    assert_close(sk.sequence_softmax(x, offsets), reference.softmax(x, offsets))
    for mode in MODES:
        assert_close(sk.sequence_pool(x, offsets, mode), reference.pool(x, offsets, mode))
        bags = sk.sequence_pool(x[index], offsets, mode, index=index)
        assert_same(bags, sk.sequence_pool(x, offsets, mode))


@pytest.mark.parametrize("width", [5, 100, 300])
def test_a_bag_over_a_table_large_enough_to_prefetch(rng, width):
    table = rng.standard_normal((400_000 // width, width), np.float32)
    bag = {"index": rng.integers(0, len(table), 200), "weights": rng.random(200)}
    offsets, grad = [0, 3, 199, 200], table[:3]
    assert_close(sk.sequence_pool(table, offsets, **bag), reference.pool(table, offsets, **bag))
    got = sk.sequence_pool_grad(grad, table, offsets, **bag).weights
    assert_close(got, reference.pool_grad(grad, table, offsets, **bag)[1])


@pytest.mark.parametrize("kind", [*MODES, "weighted"])
def test_a_bag_matches_pytorch(rng, kind):
    torch = optional("torch")
    values, offsets, options = draw(rng, [3, 0, 70, 1], 19, np.float64, kind, True)
    values = rng.normal(size=values.shape)
    table, grad = torch.tensor(values, requires_grad=True), rng.normal(size=(4, 19))
    weights = torch.tensor(options["weights"], requires_grad=True) if kind == "weighted" else None
    theirs = torch.nn.functional.embedding_bag(
        torch.tensor(options["index"]),
        table,
        torch.tensor(offsets[:-1]),
        mode=options["mode"],
        per_sample_weights=weights,
    )
    theirs.backward(torch.tensor(grad))
    assert_close(sk.sequence_pool(values, offsets, **options), theirs.detach())
    got = sk.sequence_pool_grad(grad, values, offsets, **options)
    assert_close(got.values, table.grad)
    if weights is not None:
        assert_close(got.weights, weights.grad)


@pytest.mark.parametrize("width", [1, 3, 16])
def test_float32_stays_accurate_over_a_million_rows(width):
    # One running sum of these would be off by 1%.
    values, offsets = np.full((10**6, width), 0.1, np.float32), [0, 10**6]
    index = np.zeros(10**6, int)
    for options in ({}, {"index": index}, {"weights": np.ones(10**6)}):
        np.testing.assert_allclose(sk.sequence_pool(values, offsets, **options), 1e5, 3e-6)
    np.testing.assert_allclose(sk.sequence_pool(values, offsets, "mean"), 0.1, 3e-6)
    values[0] = 1
    probs = sk.sequence_softmax(values, offsets)
    np.testing.assert_allclose(probs.sum(0, float), 1, 1e-6)
    grad = sk.sequence_softmax_grad(np.ones_like(probs), probs, offsets)
    assert abs(grad).max() < 1e-6 * probs.max()


@pytest.mark.parametrize("width", [1, 2, 5, 70])
@pytest.mark.parametrize("row", [2, 3, 70, 5000, 9001])
def test_a_nan_reaches_its_own_result_and_no_other(rng, width, row):
    values, offsets = rng.normal(size=(9004, width)).astype(np.float32), [0, 2, 9002, 9004]
    values[row, -1] = np.nan
    spoiled = np.zeros((3, width), bool)
    spoiled[1, -1] = True
    for mode in MODES:
        assert_same(np.isnan(sk.sequence_pool(values, offsets, mode)), spoiled)
    probs = sk.sequence_softmax(values, offsets)
    assert_same(np.isnan(probs), spoiled.repeat(np.diff(offsets), 0))
    values[9001, -1] = np.nan
    grad = sk.sequence_pool_grad(spoiled, values, offsets, "max").values
    assert np.argwhere(grad).tolist() == [[row, width - 1]]


def test_infinities_and_empty_sequences():
    values, offsets = [-np.inf, -np.inf, np.inf, 1, -np.inf, 2], [0, 2, 2, 4, 6]
    assert sk.sequence_pool(values, offsets, "max").tolist() == [-np.inf, 0, np.inf, 2]
    assert sk.sequence_pool(values, offsets).tolist() == [-np.inf, 0, np.inf, -np.inf]
    np.testing.assert_equal(sk.sequence_softmax(values, offsets), [np.nan] * 4 + [0, 1])
    for mode, expected in {"max": [1, 0, 2, 0, 0, 4], "mean": [0.5, 0.5, 1, 1, 2, 2]}.items():
        for index in (None, range(6)):
            got = sk.sequence_pool_grad([1, np.nan, 2, 4], values, offsets, mode, index=index)
            assert got.values.tolist() == expected


@pytest.mark.parametrize("width", [1, 4, 37])
def test_bits_depend_on_neither_the_threads_nor_the_batch(rng, width):
    offsets = np.cumsum([0, 5, 30_000, 0, *rng.integers(0, 40, 5000), 9000, 4097])
    values = rng.normal(size=(offsets[-1], width)).astype(np.float32)

    def results(values, offsets):
        pooled = [sk.sequence_pool(values, offsets, mode) for mode in MODES]
        pooled.append(sk.sequence_pool(values, offsets, weights=values[:, 0]))
        rows = [sk.sequence_softmax(values, offsets)]
        rows += [sk.sequence_pool_grad(pooled[0], values, offsets, m).values for m in MODES]
        return np.hstack(pooled), np.hstack(rows)

    sk.set_num_threads(1)
    pooled, rows = results(values, offsets)
    sk.set_num_threads(3)
    take_counts()
    for got, expected in zip(results(values, offsets), (pooled, rows), strict=True):
        assert_same(got, expected)
    assert take_counts()["teams"]
    for i in (0, 1, 7, len(pooled) - 2, len(pooled) - 1):
        part = slice(*offsets[i : i + 2])
        alone = results(values[part], [0, part.stop - part.start])
        assert_same(alone[0][0], pooled[i])
        assert_same(alone[1], rows[part])
    for i in np.flatnonzero(np.diff(offsets) <= 2)[:30]:  # alone, these fit in one vector
        part = slice(*offsets[i : i + 2])
        assert_same(results(values[part], [0, part.stop - part.start])[0][0], pooled[i])


def test_a_bag_converts_only_the_rows_that_it_reads():
    table = np.broadcast_to(np.float16([1, 2]), (2**40, 2))
    assert_same(sk.sequence_pool(table, [0, 2], index=[5, 2**39]), np.float32([[2, 4]]))
    grad = sk.sequence_pool_grad([[1, 3]], table, [0, 2], "max", index=[2**39, 5], sparse=True)
    assert grad.values.rows.tolist() == [5, 2**39]
    assert grad.values.values.tolist() == [[0, 0], [1, 3]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mode": "avg"}, ValueError, "mode must be one of"),
        ({"mode": "max", "weights": [1, 1]}, ValueError, "weights need mode 'sum'"),
        ({"weights": [1]}, ValueError, "each of the 2 rows"),
        ({"index": [0, -1]}, IndexError, r"index\[1\] = -1"),
        ({"index": [0]}, ValueError, r"len\(index\) = 1"),
        ({"sparse": True}, ValueError, "needs an index"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        sk.sequence_pool_grad([1.0], [1.0, 2.0], [0, 2], **options)
