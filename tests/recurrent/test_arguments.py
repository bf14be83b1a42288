"""What the recurrent models refuse, and what they keep from their callers."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given

import seqkern as sk
from support import (
    arrays_in,
    assert_all_same,
    assert_same,
    cell_options,
    disguises,
    each_cell,
    forms,
    on_state,
    random_batch,
    random_gru,
    random_layer,
    random_stack,
    random_state,
    seeds,
    stack_of,
)


@each_cell
def test_any_memory_layout_gives_the_same_result(rng, form, tmp_path):
    layer = random_layer(rng, form, 3, 5)
    (x, offsets), state = random_batch(rng, [4, 2], 3), random_state(rng, layer, 2)
    np.save(tmp_path / "x.npy", x)
    expected = layer(x, offsets, state).y
    for held in (x.tolist(), x.astype("g"), np.load(tmp_path / "x.npy", mmap_mode="r")):
        assert_same(layer(held, offsets, on_state(np.ndarray.tolist, state)).y, expected)
    for name in disguises(x):

        def disguise(array, name=name):
            return disguises(array)[name]

        model = type(layer)(*map(disguise, arrays_in(layer.weights)))
        assert_same(model(disguise(x), disguise(offsets), on_state(disguise, state)).y, expected)


@pytest.mark.parametrize(("cell", "gates"), [(sk.GRU, 3), (sk.LSTM, 4)])
@pytest.mark.parametrize(
    ("kinds", "dtype"), [("ee", "f4"), ("ff", "f4"), ("fd", "f8"), ("bb", "f8"), ("qf", "f8")]
)
def test_the_weight_matrices_set_the_type(cell, gates, kinds, dtype):
    layer = cell(*(np.ones((gates, 1), kind) for kind in kinds), np.ones(gates))
    assert layer.dtype == layer([[1]]).y.dtype == layer.weights.bias_ih.dtype == dtype


@pytest.mark.parametrize(("cell", "gates"), [(sk.GRU, 3), (sk.LSTM, 4)])
def test_a_layer_is_immutable(cell, gates):
    weight = np.ones((gates, 1))
    layer = cell(weight, weight)
    before = layer([[1.0]]).y
    weight[:] = 7
    layer.weights.weight_ih.dtype = np.uint8
    assert_same(layer([[1.0]]).y, before)
    assert (layer.weights.weight_ih == 1).all()
    assert layer.vjp([[1.0]]).backward().weight_ih.shape == (gates, 1)
    with pytest.raises(ValueError, match="WRITEABLE"):
        layer.weights.weight_ih.flags.writeable = True
    for name in ("reverse", "weights", "hidden_size", "other"):
        with pytest.raises(AttributeError):
            setattr(layer, name, 1)


@given(seeds, forms, cell_options)
def test_copies_keep_weights_and_options(rng, form, options):
    layer = random_layer(rng, form, 2, 3, **options, batch_first=False)
    x, stack = rng.standard_normal((4, 3, 2)), stack_of([layer])
    assert {name: getattr(layer, name) for name in options} == options
    assert_same(layer.with_weights(*layer.weights)(x).y, layer(x).y)
    assert_same(stack.with_weights(*stack.weights)(x).y, layer(x).y)
    for model, rows in ((layer, x), (stack, x), (stack.with_embedding(x[0]), [[2, 0], [1, 1]])):
        twins = pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
        for twin in (*twins, model.with_precision("int8").with_precision("full")):
            assert_all_same(twin(rows), model(rows))


@each_cell
def test_with_weights_keeps_what_is_left_out(rng, form):
    layer = random_layer(rng, form, 2, 3)
    stack, matrices = stack_of([layer]), layer.weights[:2]
    assert_all_same(layer.with_weights(*matrices).weights, layer.weights)
    assert_all_same(stack.with_weights(matrices).weights, stack.weights)
    assert layer.with_weights(bias_hh=None).weights.bias_hh is None
    assert stack.with_weights((*matrices, None)).weights[0].bias_ih is None
    with pytest.raises(ValueError, match="weights must be 1 tuples"):
        stack.with_weights(matrices, matrices)


@each_cell
def test_a_model_that_may_be_time_major_refuses_to_guess(rng, form):
    stack = random_stack(rng, ["forward"], 2, 3, form=form, batch_first=None)
    for model, x in (stack, np.ones((4, 4, 2))), (stack.with_embedding([[1, 2]]), [[0], [0]]):
        assert model(x[0]).y.ndim == 2
        with pytest.raises(ValueError, match="batch_first"):
            model(x)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weight_hh": np.ones((2, 6))}, ValueError, r"weight_hh must have shape \(3H, H\)"),
        ({"weight_ih": np.ones((4, 6))}, ValueError, r"weight_ih must have shape \(6, E\)"),
        ({"bias_hh": np.ones(2)}, ValueError, r"bias_hh must have shape \(6,\)"),
        ({"weight_ih": np.ones((6, 4), complex)}, TypeError, "weight_ih must hold real numbers"),
        ({"activation": "gelu"}, ValueError, "activation must be one of .* not 'gelu'"),
        ({"gate_activation": 1}, ValueError, "gate_activation must be one of"),
        ({"preactivation_clip": 0}, ValueError, "preactivation_clip must be a positive"),
        ({"preactivation_clip": np.nan}, ValueError, "preactivation_clip must be a positive"),
        ({"reverse": "no"}, ValueError, "reverse must be True or False"),
        ({"precision": "half"}, ValueError, "precision must be"),
    ],
)
def test_bad_constructor_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        sk.GRU(**{"weight_ih": np.ones((6, 4)), "weight_hh": np.ones((6, 2))} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((3, 5))}, ValueError, r"x must have shape \(rows, 4\).* not \(3, 5\)"),
        ({"x": np.ones((1, 3, 4))}, ValueError, "when offsets are given"),
        ({"x": np.ones(4), "offsets": None}, ValueError, r"x must have shape \(steps, 4\)"),
        ({"x": np.ones((3, 4), complex)}, TypeError, "x must hold real numbers"),
        ({"x": np.full((3, 4), "1")}, TypeError, "x must hold real numbers"),
        ({"x": np.ma.ones((3, 4))}, TypeError, "masked"),
        ({"x": [np.ones((1, 4)), np.ones((2, 4))]}, ValueError, r"concat\(\) makes a ragged"),
        ({"x": iter(np.ones((3, 4)))}, TypeError, "make a list of the iterator"),
        ({"offsets": [0, 1, 4]}, ValueError, "offsets must end at"),
        ({"h0": np.ones((3, 2))}, ValueError, r"h0 must have shape \(2, 2\) or \(2,\)"),
        ({"h0": 0.0}, ValueError, "h0 must have shape"),
    ],
)
def test_bad_calls_write_nothing(rng, changes, error, message):
    out = np.full((3, 2), 7, np.float32)
    with pytest.raises(error, match=message):
        random_gru(rng, 4, 2)(**{"x": np.ones((3, 4)), "offsets": [0, 1, 3]} | changes, out=out)
    assert (out == 7).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("clip", "kept"), [(np.float32(3), 3), (np.float16(3), 3), (10**400, None), (np.inf, None)]
)
def test_a_clip_may_be_any_positive_number(rng, clip, kept):
    assert random_gru(rng, 1, 1, preactivation_clip=clip).preactivation_clip == kept


def test_a_result_of_several_arrays_is_not_taken_for_one(rng):
    model = random_gru(rng, 2, 2).with_embedding(np.ones((9, 2)))
    with pytest.raises(TypeError, match=r"x is a whole Ragged\(values, offsets\)"):
        model.final_state(sk.concat([[1, 2], [3]]))
    with pytest.raises(TypeError, match=r"h0 is a whole GRUOutput\(y, h\)"):
        model([1], [0, 1], model([1], [0, 1]))


def test_out_must_not_overlap_an_input(rng):
    gru, block = random_gru(rng, 2, 2), np.zeros((4, 2), np.float32)
    x = np.ones((3, 2))
    assert gru(x, out=block[:3]).y.base is block
    for call in (
        lambda: gru(block[:3], out=block[1:]),
        lambda: gru(x, h0=block[0], out=block[:3]),
        lambda: gru.step(block[:3], x, out=block[:3]),
        lambda: gru.step(x, block[:3], out=block[1:]),
        lambda: gru.step(x, block[0], out=block[:3]),
    ):
        with pytest.raises(ValueError, match="out overlaps"):
            call()


def test_bad_tokens(rng):
    model = random_gru(rng, 2, 3).with_embedding(np.ones((5, 2)))
    with pytest.raises(IndexError, match=r"x\[1\] = 5 is out of range for 5 tokens"):
        model([0, 5])
    with pytest.raises(IndexError, match="x = -1"):
        model.step(-1, np.zeros(3))
    with pytest.raises(TypeError, match="x must hold integers"):
        model([1.0])
    with pytest.raises(ValueError, match=r"table must have shape \(tokens, 2\)"):
        random_gru(rng, 2, 3).with_embedding(np.ones((2, 5)))


def test_bad_stacks(rng):
    gru, back = random_gru(rng, 3, 3), random_gru(rng, 3, 3, reverse=True)
    for layers, error, message in [
        ([], ValueError, "at least one"),
        ([gru, (gru,)], TypeError, r"layers\[1\] must be a GRU or"),
        ([(gru, gru)], ValueError, r"must be \(forward, backward\)"),
        ([(gru, back), gru], ValueError, r"layers\[1\] has input_size 3, but needs 6"),
        ([gru, random_gru(rng, 3, 4)], ValueError, "hidden_size 4"),
        ([gru, random_gru(rng, 3, 3, np.float64)], ValueError, "dtype float64"),
    ]:
        with pytest.raises(error, match=message):
            sk.GRUStack(layers)
    with pytest.raises(ValueError, match="no reversed layer"):
        sk.GRUStack([gru, back]).step(np.ones(3), np.ones((2, 3)))
    with pytest.raises(ValueError, match=r"h0 must have shape \(2, 1, 3\) or \(2, 3\)"):
        sk.GRUStack([gru, back])(np.ones((4, 3)), h0=np.ones(3))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_hh": np.ones((8, 3))}, r"weight_hh must have shape \(4H, H\)"),
        ({"weight_ih": np.ones((6, 4))}, r"weight_ih must have shape \(8, E\)"),
        ({"weight_hr": np.ones((1, 2))}, r"weight_hr must have shape \(2, 2\)"),
        ({"peephole": np.ones(6)}, r"peephole must have shape \(3, 2\)"),
    ],
)
def test_bad_lstm_weights(changes, message):
    with pytest.raises(ValueError, match=message):
        sk.LSTM(**{"weight_ih": np.ones((8, 4)), "weight_hh": np.ones((8, 2))} | changes)


def test_bad_lstm_states(rng):
    lstm, x = random_layer(rng, "lstm, projected", 1, 3), np.ones((2, 1))
    h, c = random_state(rng, lstm, 2)
    for call, error, message in [
        (lambda: lstm(x, state=np.ones((2, 3))), TypeError, r"state must be a pair \(h, c\)"),
        (lambda: lstm(x, state=lstm(x)), TypeError, "state is a whole LSTMOutput"),
        (lambda: lstm.step(x, (c, h)), ValueError, r"state.h must have shape \(2, 2\)"),
        (lambda: lstm.step(x, (h, None)), TypeError, "begin with zeros"),
        (lambda: lstm.step(x, (h, c), out=(c.ravel()[:4].reshape(2, 2), c)), ValueError, "overlap"),
        (lambda: sk.LSTMStack([random_gru(rng, 1, 1)]), TypeError, "must be an LSTM"),
    ]:
        with pytest.raises(error, match=message):
            call()


@each_cell
def test_bad_streams_write_nothing(rng, form):
    layer, x = random_layer(rng, form, 2, 3), np.ones((2, 2))
    states = random_state(rng, layer, 4)
    before = on_state(np.copy, states)
    for given_states, streams, error, message in [
        (states, [0, 4], IndexError, r"streams\[1\] = 4 is out of range for 4 streams"),
        (states, [0, -1], IndexError, "out of range"),
        (states, [0], ValueError, r"streams must have shape \(2,\)"),
        (states, [0.0, 1.0], TypeError, "streams must hold integers"),
        (on_state(lambda a: a[0], states), [0, 1], ValueError, r"shape \(streams, 3\)"),
        (on_state(lambda a: a[::2], states), [0, 1], ValueError, "C-contiguous"),
        (on_state(np.float64, states), [0, 1], TypeError, "must have dtype float32"),
        (on_state(np.ndarray.tolist, states), [0, 1], TypeError, "must be a NumPy array"),
    ]:
        with pytest.raises(error, match=message):
            layer.step_streams(x, given_states, streams)
    assert_all_same(states, before)
