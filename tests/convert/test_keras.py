import os
from functools import partial

import numpy as np
import pytest
from scipy.special import softmax

import seqkern as sk
from support import assert_close, optional, random_batch

os.environ["KERAS_BACKEND"] = "torch"
keras = optional("keras")
layers, from_keras = keras.layers, sk.convert.from_keras
RESULTS = {"return_sequences": True, "return_state": True}
SIGMOID = {"recurrent_activation": "sigmoid"}
# Keras's get_weights() causes this on its PyTorch back end.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


def built(layer, rng):
    layer.build((None, None, 5))
    layer.set_weights([rng.uniform(-0.4, 0.4, w.shape) for w in layer.get_weights()])
    return layer


def assert_matches(model, layer, rng):
    x, offsets = random_batch(rng, [4, 1, 6], 5)
    y, h = model(x, offsets)
    if getattr(layer, "go_backwards", False):
        y = sk.sequence_reverse(y, offsets)
    for i, sequence in enumerate(sk.split(x, offsets)):
        expected_y, *expected_h = (result.detach()[0].numpy() for result in layer(sequence[None]))
        assert_close(y[offsets[i] : offsets[i + 1]], expected_y)
        # Keras lists an LSTM's h and c for one direction, then for the other.
        parts = np.stack(h, axis=-2) if isinstance(h, tuple) else h[..., None, :]
        assert_close(parts[..., i, :, :].reshape(len(expected_h), -1), expected_h)


each_cell = pytest.mark.parametrize(
    ("kind", "own"),
    [
        (layers.GRU, {"reset_after": False, "recurrent_activation": "sigmoid"}),
        (layers.GRU, {"reset_after": True}),
        (layers.LSTM, {"recurrent_activation": "sigmoid"}),
    ],
)


@each_cell
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"go_backwards": True},
        {"use_bias": False},
        {"activation": "relu", "recurrent_activation": "tanh", "dropout": 0.5},
        {"activation": None},
    ],
)
def test_layers_and_their_weights(rng, kind, own, options):
    layer = built(kind(7, **own | options, **RESULTS), rng)
    convert = partial(from_keras, input_order="go_backwards" in options)
    assert_matches(convert(layer), layer, rng)
    assert_matches(convert(layer.get_weights(), **own | options), layer, rng)
    assert_matches(convert(layer.get_weights(), **layer.get_config()), layer, rng)


@each_cell
def test_bidirectional(rng, kind, own):
    layer = built(layers.Bidirectional(kind(7, **own, **RESULTS)), rng)
    assert_matches(from_keras(layer), layer, rng)
    assert_matches(from_keras(layer.get_weights(), **own), layer, rng)


@pytest.mark.parametrize("kind", [layers.GRU, layers.LSTM])
def test_rows_in_another_order_than_keras_need_consent(rng, kind):
    layer = built(kind(7, go_backwards=True, return_sequences=True), rng)
    for source, options in ((layer, {}), (layer.get_weights(), {"go_backwards": True} | SIGMOID)):
        with pytest.raises(ValueError, match="input_order=True"):
            from_keras(source, **options)
    last_only, x = built(kind(7, go_backwards=True), rng), rng.standard_normal((2, 3, 5), "f")
    assert_close(from_keras(last_only)(x).y[:, 0], last_only(x).detach())


def test_time_major_input(rng):
    layer, x = (
        built(layers.Bidirectional(layers.LSTM(7, **RESULTS)), rng),
        rng.random((3, 3, 5), "f"),
    )
    expected = layer(x)[0].detach().numpy()
    assert_close(from_keras(layer)(x).y, expected)
    assert_close(from_keras(layer, batch_first=False)(x.swapaxes(0, 1)).y, expected.swapaxes(0, 1))
    with pytest.raises(ValueError, match="batch_first"):
        from_keras(layer.get_weights(), time_major=True, **SIGMOID)(x)


def test_a_backward_layer_keeps_its_own_options(rng):
    backward = layers.GRU(7, activation="relu", reset_after=False, go_backwards=True, **RESULTS)
    layer = built(layers.Bidirectional(layers.GRU(7, **RESULTS), backward_layer=backward), rng)
    assert_matches(from_keras(layer), layer, rng)


@pytest.mark.parametrize("kind", [layers.GRUCell, layers.LSTMCell])
def test_cells(rng, kind):
    layer = built(layers.RNN(kind(7, activation="relu"), **RESULTS), rng)
    assert_matches(from_keras(layer), layer, rng)
    assert_matches(from_keras(layer.cell), layer, rng)


@pytest.mark.parametrize("backwards", [False, True])
def test_stacked_cells(rng, backwards):
    x, options = rng.random((2, 4, 5), "f"), {"go_backwards": backwards}
    alike = built(layers.RNN([layers.LSTMCell(3), layers.LSTMCell(3)], **options), rng)
    assert_close(from_keras(alike).final_state(x).h[-1], alike(x).detach())
    mixed = built(layers.RNN([layers.LSTMCell(6), layers.GRUCell(3)], **options), rng)
    first, second = from_keras(mixed)
    assert_close(second.final_state(first(x).y), mixed(x).detach())


def test_the_advice_for_two_directions_of_stacked_cells(rng):
    cells = layers.RNN([layers.GRUCell(3), layers.GRUCell(3)], return_sequences=True)
    layer, x = built(layers.Bidirectional(cells), rng), rng.random((2, 4, 5), "f")
    with pytest.raises(ValueError, match="forward_layer and backward_layer apart"):
        from_keras(layer)
    sides = [from_keras(s, input_order=True) for s in (layer.forward_layer, layer.backward_layer)]
    assert_close(np.dstack([side(x).y for side in sides]), layer(x).detach())


def test_a_stateful_layer_needs_consent(rng):
    layer = layers.GRU(7, stateful=True)
    x = rng.standard_normal((2, 3, 5), np.float32)
    layer(x)
    with pytest.raises(ValueError, match="stateful=True"):
        from_keras(layer)
    gru = from_keras(layer, stateful=False)
    assert_close(gru.final_state(x, h0=gru.final_state(x)), layer(x).detach())


class Custom(layers.GRU):
    pass


def tanh(x):
    return 2 * keras.ops.tanh(x)


@pytest.mark.parametrize("option", ["activation", "recurrent_activation"])
def test_an_activation_that_only_shares_a_name_is_refused(rng, monkeypatch, option):
    layer = built(layers.LSTM(3, **{option: tanh}), rng)
    # As Keras 2 does.
    monkeypatch.setattr(keras.src.activations, "serialize", lambda function: function.__name__)
    assert layer.get_config()[option] == "tanh"
    with pytest.raises(ValueError, match=f"^{option}=.*not in keras.activations"):
        from_keras(layer)


@each_cell
def test_keras_3s_hard_sigmoid(rng, kind, own):
    layer = built(kind(3, **own | {"recurrent_activation": "hard_sigmoid"}, **RESULTS), rng)
    assert_matches(from_keras(layer), layer, rng)
    with pytest.raises(ValueError, match=r"'keras3_hard_sigmoid'.*say which"):
        from_keras(layer.get_weights(), **layer.get_config())
    model = from_keras(layer.get_weights(), recurrent_activation="keras3_hard_sigmoid")
    assert_matches(model, layer, rng)


@pytest.mark.parametrize("use_bias", [False, True])
@pytest.mark.parametrize("activation", [None, "relu", "sigmoid", "hard_sigmoid"])
def test_dense_layers(rng, activation, use_bias):
    layer, x = built(layers.Dense(4, activation, use_bias), rng), rng.random((2, 3, 5), "f") * 9
    name = "keras3_hard_sigmoid" if activation == "hard_sigmoid" else activation
    each_step = layers.TimeDistributed(layer)
    for dense in (
        from_keras(layer),
        from_keras(each_step),
        from_keras(layer.get_weights(), activation=name),
    ):
        assert_close(dense(x), layer(x).detach())


def test_a_softmax_is_left_out_only_on_request(rng):
    layer, x = built(layers.Dense(4, "softmax", name="head"), rng), rng.random((2, 5), "f")
    with pytest.raises(ValueError, match=r"without_activation=\['head'\]"):
        from_keras(layer)
    logits = from_keras(layer, without_activation=["head"])(x)
    assert_close(softmax(logits, axis=1), layer(x).detach())


def test_the_advice_for_another_merge_mode(rng):
    layer = built(layers.Bidirectional(layers.GRU(3, return_sequences=True), "sum"), rng)
    x = rng.random((2, 4, 5), "f")
    assert_close(
        sum(np.split(from_keras(layer, merge_mode="concat")(x).y, 2, -1)), layer(x).detach()
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.LSTM(3, activation="hard_sigmoid"), "activation='hard_sigmoid'"),
        (lambda: layers.GRU(3, activation=tanh), "activation=.*not supported"),
        (lambda: layers.Bidirectional(layers.GRU(3), merge_mode="sum"), "merge_mode='sum'"),
        (
            lambda: layers.Bidirectional(
                layers.GRU(3, go_backwards=True), backward_layer=layers.GRU(3)
            ),
            "go_backwards=True",
        ),
        (lambda: layers.Bidirectional(layers.SimpleRNN(3)), "not SimpleRNN"),
        (
            lambda: layers.Bidirectional(
                layers.GRU(3), backward_layer=layers.LSTM(3, go_backwards=True)
            ),
            "a GRU in one direction and an LSTM",
        ),
        (lambda: Custom(3), "not Custom"),
        (lambda: keras.Sequential([layers.GRU(3, name="encoder")]), "'encoder: GRU'"),
    ],
)
def test_refused_layers(rng, make, message):
    layer = built(make(), rng)
    with pytest.raises(ValueError, match=message):
        from_keras(layer)


def test_refused_weights_and_options(rng):
    layer = layers.GRU(3)
    with pytest.raises(ValueError, match="not built"):
        from_keras(layer)
    weights = built(layer, rng).get_weights()
    with pytest.raises(TypeError, match="drop 'go_backwards'"):
        from_keras(layer, go_backwards=True)
    for source, options, message in (
        (built(layers.SimpleRNN(3), rng).get_weights(), {}, "plain RNN"),
        (weights[:2], {}, "do not record reset_after"),
        (built(layers.LSTM(3), rng).get_weights(), {}, "pass recurrent_activation='sigmoid'"),
        (weights, {"reset_after": False}, "weights show reset_after=True"),
        (weights[:2], {"use_bias": True}, "weights show use_bias=False"),
        (weights, {"reverse": True}, "'reverse'"),
        (weights[:1], {}, "do not record its activation"),
        (weights * 3, {}, "found 9 arrays"),
    ):
        with pytest.raises(ValueError, match=message):
            from_keras(source, **options)
