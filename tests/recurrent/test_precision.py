import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from reference import recurrent as reference
from support import (
    arrays_in,
    assert_all_close,
    assert_all_same,
    assert_close,
    assert_same,
    cell_options,
    each_cell,
    each_form,
    forms,
    lengths,
    random_batch,
    random_layer,
    random_stack,
    same_bits,
    seeds,
    served,
    team_of,
)

# What a layer's states lose on ordinary input.
ERRORS = {"int16": 4e-4, "int8": 8e-2}
each_precision = pytest.mark.parametrize("precision", ERRORS)
# Matrices narrower than these stay in float32.
widths = st.sampled_from([5, 32, 47, 48, 49, 64, 65, 79, 100, 128, 130])


@each_precision
@given(seeds, forms, lengths, widths, widths, cell_options)
def test_integers_stay_close_to_the_reference(
    precision, rng, form, lengths, inputs, hidden, options
):
    layer = random_layer(rng, form, inputs, hidden, **options, precision=precision)
    x, offsets = random_batch(rng, lengths, inputs)
    assert_all_close(layer(x, offsets), reference.run(layer, x, offsets), ERRORS[precision])


@each_precision
@each_cell
def test_a_features_units_do_not_matter(rng, form, precision):
    if served(precision) == "full":
        pytest.skip("this target computes it in float32")
    layer, x = random_layer(rng, form, 64, 64), rng.standard_normal((20, 9, 64))
    units = 10.0 ** rng.integers(-6, 7, 64)
    weight = (layer.weights.weight_ih / units).astype(np.float32)
    weight[:, 0], x[..., 0] = 0, 1.8e9  # a timestamp that the model ignores

    def rms_error(weight, x):
        exact = layer.with_weights(weight)
        return (exact.with_precision(precision)(x).y - exact(x).y).std()

    plain = rms_error((weight * units).astype(np.float32), x)
    assert 0 < rms_error(weight, x * units) < 1.1 * plain < ERRORS[precision] / 10


@same_bits
@each_precision
@each_form
def test_the_same_bits_rule_holds(rng, precision, form):
    stack = random_stack(rng, ["forward"] * 2, 50, 450, form=form, precision=precision)
    # Rows of many sizes, so that they take different formats.
    table = rng.standard_normal((200, 50)) * 10 ** rng.uniform(-1, 3, (200, 1))
    offsets = np.cumsum([0, 80, *rng.integers(0, 6, 90)])
    ids = rng.integers(0, 200, offsets[-1])
    sk.set_num_threads(1)
    y, final = stack(table[ids], offsets)
    state = stack.final_state([])
    for row in range(5):
        state = stack.step(table[ids[row]], state)
        assert_same(arrays_in(state)[0][1], y[row])
    for threads in (2, 5):
        with team_of(threads, split_products=True):
            assert_same(stack(table[ids[:80]]).y, y[:80])
        assert_all_same(stack.with_embedding(table).final_state(ids, offsets), final)
    embedded = stack.with_precision("full").with_embedding(table).with_precision(precision)
    assert_all_same(embedded.final_state(ids, offsets), final)


@each_precision
@each_cell
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_what_is_not_finite_acts_as_at_full_precision(rng, form, precision, poison):
    layer = random_layer(rng, form, 70, 64, precision=precision)
    x, offsets = random_batch(rng, [6] * 70, 70)
    clean = layer(x, offsets).y
    x[2, -1] = poison
    y = layer(x, offsets).y
    assert_close(y, layer.with_precision("full")(x, offsets).y, ERRORS[precision])
    assert_same(np.delete(y, range(2, 6), 0), np.delete(clean, range(2, 6), 0))
    weight = layer.weights.weight_hh.copy()
    weight[7, 3] = poison
    assert np.flatnonzero(np.isnan(layer.with_weights(weight_hh=weight)(x[:1]).y)).tolist() == [7]


@each_precision
@each_cell
def test_the_error_of_a_layer_that_forgets_levels_off(rng, form, precision):
    layer, x = random_layer(rng, form, 32, 64), rng.standard_normal((100_000, 32))
    errors = layer.with_precision(precision)(x).y - layer(x).y
    assert errors.any() == (served(precision) != "full")
    assert errors[-5000:].std() <= 1.1 * errors[:5000].std()


@each_cell
def test_integer_models_are_float32_and_do_not_train(rng, form):
    layer = random_layer(rng, form, 3, 4, np.float64)
    small = layer.with_precision("int8")
    assert small.dtype == small([[1, 2, 3]]).y.dtype == np.float32
    assert_same(small.with_precision("full")([[1, 2, 3]]).y, layer([[1, 2, 3]]).y)
    assert pickle.loads(pickle.dumps(small)).precision == "int8"
    table = rng.standard_normal((5, 3))
    restored = small.with_embedding(table).with_precision("full")
    assert_same(restored([4, 0]).y, layer(table[[4, 0]]).y)
    for model in (small, random_stack(rng, ["both"], 3, 4, form=form, precision="int8")):
        with pytest.raises(ValueError, match="vjp needs precision 'full', not 'int8'"):
            model.vjp([[1, 2, 3]])
