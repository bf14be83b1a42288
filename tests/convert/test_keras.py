import os

import numpy as np
import pytest

import seqkern as sk
from support import assert_close, optional, random_batch

os.environ["KERAS_BACKEND"] = "torch"
keras = optional("keras")
layers, from_keras = keras.layers, sk.convert.from_keras
RESULTS = {"return_sequences": True, "return_state": True}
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
        assert_close(np.atleast_2d(h[..., i, :]), expected_h)


@pytest.mark.parametrize("reset_after", [False, True])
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
def test_layers_and_their_weights(rng, reset_after, options):
    options = options | {"reset_after": reset_after}
    layer = built(layers.GRU(7, **options, **RESULTS), rng)
    assert_matches(from_keras(layer), layer, rng)
    assert_matches(from_keras(layer.get_weights(), **options), layer, rng)
    assert_matches(from_keras(layer.get_weights(), **layer.get_config()), layer, rng)


@pytest.mark.parametrize("reset_after", [False, True])
def test_bidirectional(rng, reset_after):
    layer = built(layers.Bidirectional(layers.GRU(7, reset_after=reset_after, **RESULTS)), rng)
    assert_matches(from_keras(layer), layer, rng)
    assert_matches(from_keras(layer.get_weights()), layer, rng)


def test_a_backward_layer_keeps_its_own_options(rng):
    backward = layers.GRU(7, activation="relu", reset_after=False, go_backwards=True, **RESULTS)
    layer = built(layers.Bidirectional(layers.GRU(7, **RESULTS), backward_layer=backward), rng)
    assert_matches(from_keras(layer), layer, rng)


def test_cells(rng):
    layer = built(layers.RNN(layers.GRUCell(7, activation="relu"), **RESULTS), rng)
    assert_matches(from_keras(layer), layer, rng)
    assert_matches(from_keras(layer.cell), layer, rng)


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


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.GRU(3, recurrent_activation="hard_sigmoid"), "activation='hard_sigmoid'"),
        (lambda: layers.GRU(3, activation=tanh), "activation=.*not supported"),
        (lambda: layers.Bidirectional(layers.GRU(3), merge_mode="sum"), "merge_mode='sum'"),
        (
            lambda: layers.Bidirectional(
                layers.GRU(3, go_backwards=True), backward_layer=layers.GRU(3)
            ),
            "go_backwards=True",
        ),
        (lambda: layers.Bidirectional(layers.LSTM(3)), "not LSTM"),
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
        (built(layers.LSTM(3), rng).get_weights(), {}, "LSTM"),
        (weights, {"reset_after": False}, "weights show reset_after=True"),
        (weights[:2], {"use_bias": True}, "weights show use_bias=False"),
        (weights, {"reverse": True}, "'reverse'"),
        (weights[:1], {}, "found 1 arrays"),
    ):
        with pytest.raises(ValueError, match=message):
            from_keras(source, **options)
