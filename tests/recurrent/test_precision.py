import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from reference import gru as reference
from support import (
    assert_close,
    assert_same,
    cell_options,
    lengths,
    random_batch,
    random_gru,
    random_stack,
    run_code,
    seeds,
)

# The error of one product, relative to the norms of its row and column.
ERRORS = {"int16": 1e-4, "int8": 2e-2}
each_precision = pytest.mark.parametrize("precision", ERRORS)
# Matrices narrower than these stay in float32.
widths = st.sampled_from([5, 32, 47, 48, 49, 64, 65, 79, 100, 128, 130])


def product_gru(weight, precision):
    """One step from a zero state gives x @ weight.T: the update gate is 0, and nothing is bent."""
    zeros = np.zeros((3 * len(weight), len(weight)), np.float32)
    weight_ih = np.vstack([0 * weight, 0 * weight, weight]).astype(np.float32)
    return sk.GRU(
        weight_ih, zeros, gate_activation="relu", activation="identity", precision=precision
    )


def product(x, weight, precision):
    return product_gru(weight, precision).final_state(x[:, None])


@each_precision
@given(seeds, lengths, widths, widths, cell_options)
def test_integers_stay_close_to_the_reference(precision, rng, lengths, inputs, hidden, options):
    gru = random_gru(rng, inputs, hidden, **options, precision=precision)
    x, offsets = random_batch(rng, lengths, inputs)
    for got, expected in zip(gru(x, offsets), reference.run(gru, x, offsets), strict=True):
        assert_close(got, expected, 4 * ERRORS[precision])


@each_precision
def test_no_sum_overflows_at_any_width(rng, precision):
    for width in range(1, 4097):
        rows = np.zeros((7, width))
        rows[0], rows[1], rows[2], rows[3] = 1, -1, rng.choice([-1, 1], width), np.arange(width)
        rows[4, 0] = rows[5, -1] = 1
        weight = np.resize(rows, (64 if width < 128 else 16, width))
        x = np.vstack([rows * scale for scale in (1, 1e28, 1e-28)]).astype(np.float32)
        exact = x.astype(np.float64)
        norms = np.outer(np.linalg.norm(exact, axis=1), np.linalg.norm(weight, axis=1))
        error = abs(product(x, weight, precision) - exact @ weight.T)
        # Equal entries all round the same way, so their error grows with the root of the width.
        assert (error <= 15 * ERRORS["int16"] * norms + ERRORS[precision] * norms).all(), width


@each_precision
def test_integers_are_really_used(rng, precision):
    x, weight = rng.standard_normal((50, 200)), rng.standard_normal((64, 200))
    error = (product(x, weight, precision) - x @ weight.T).std() / 200**0.5
    assert ERRORS[precision] / 4 < error < 2 * ERRORS[precision]


@each_precision
def test_every_target_finds_the_same_sums(rng, precision, tmp_path):
    cases = [
        (product_gru(rng.standard_normal((70, n)), precision), rng.standard_normal((9, 1, n)))
        for n in (32, 48, 101, 256, 1000)
    ]
    (tmp_path / "cases").write_bytes(pickle.dumps([(g, x, g.final_state(x)) for g, x in cases]))
    code = f"""
        import pickle
        for gru, x, expected in pickle.load(open({str(tmp_path / "cases")!r}, "rb")):
            assert (gru.final_state(x) == expected).all()
    """
    for target in sk.info()["targets"]:
        run_code(code, SEQKERN_TARGET=target, SEQKERN_VNNI="0")


@each_precision
@pytest.mark.parametrize("reset_after", [True, False])
def test_the_same_bits_rule_holds(rng, precision, reset_after):
    stack = random_stack(rng, ["forward"] * 2, 50, 300, reset_after=reset_after)
    stack, table = stack.with_precision(precision), rng.standard_normal((200, 50))
    offsets = np.cumsum([0, 80, *rng.integers(0, 6, 90)])
    ids = rng.integers(0, 200, offsets[-1])
    sk.set_num_threads(1)
    y, h = stack(table[ids], offsets)
    state = np.zeros((2, 300))
    for row in range(5):
        state = stack.step(table[ids[row]], state)
        assert_same(state[1], y[row])
    for threads in (2, 5):
        sk.set_num_threads(threads)
        assert_same(stack(table[ids[:80]]).y, y[:80])
        assert_same(stack.with_embedding(table).final_state(ids, offsets), h)
    embedded = stack.with_precision("full").with_embedding(table).with_precision(precision)
    assert_same(embedded.final_state(ids, offsets), h)


@each_precision
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_row_that_is_not_finite_spoils_only_its_sequence(rng, precision, poison):
    gru = random_gru(rng, 70, 64, precision=precision)
    x, offsets = random_batch(rng, [6] * 70, 70)
    clean = gru(x, offsets).y
    x[2, -1] = poison
    y = gru(x, offsets).y
    assert np.isnan(y[2:6]).all()
    assert_same(np.delete(y, range(2, 6), 0), np.delete(clean, range(2, 6), 0))
    weights = [w.copy() for w in gru.weights]
    weights[1][7, 3] = poison
    assert np.flatnonzero(np.isnan(gru.with_weights(*weights)(x[:1]).y)).tolist() == [7]


@each_precision
def test_the_error_does_not_drift(rng, precision):
    gru, x = random_gru(rng, 32, 64), rng.standard_normal((100_000, 32))
    errors = gru.with_precision(precision)(x).y - gru(x).y
    assert 0 < errors[-5000:].std() < 1.1 * errors[:5000].std()


def test_integer_models_are_float32_and_do_not_train(rng):
    gru = random_gru(rng, 3, 4, np.float64)
    small = gru.with_precision("int8")
    assert small.dtype == small([[1, 2, 3]]).y.dtype == np.float32
    assert_same(small.with_precision("full")([[1, 2, 3]]).y, gru([[1, 2, 3]]).y)
    assert pickle.loads(pickle.dumps(small)).precision == "int8"
    table = rng.standard_normal((5, 3))
    restored = small.with_embedding(table).with_precision("full")
    assert_same(restored([4, 0]).y, gru(table[[4, 0]]).y)
    for model in (small, sk.GRUStack([small])):
        with pytest.raises(ValueError, match="vjp needs precision 'full', not 'int8'"):
            model.vjp([[1, 2, 3]])
