"""Writes this folder's models with Keras, and their layers' outputs on `x`.

It needs TensorFlow and tf_keras. Run `python record.py keras` and `python record.py tf_keras`.
The files here are from Keras 3.16.0 and tf_keras 2.22.0.
"""

import importlib
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

keras = importlib.import_module(sys.argv[1])
layers, version = keras.layers, int(keras.__version__[0])
FOLDER, ROWS = Path(__file__).parent, {"return_sequences": True}
rng = np.random.default_rng(0)
x = rng.normal(size=(2, 5, 3)).astype("float32")


def randomise(model):
    model.set_weights([rng.uniform(-1, 1, w.shape) for w in model.get_weights()])
    return model


def keep(model, name):
    """The files are mostly zeros, so they are kept in one compressed archive."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/{name}")
        archive.write(f"{folder}/{name}", name)


def every_layer():
    """All read `x`, so that each can be checked alone. Their names do not sort in their order."""
    hard = {"recurrent_activation": "hard_sigmoid", **ROWS}
    backward = layers.GRU(2, activation="relu", go_backwards=True, **ROWS)
    inner = [
        layers.Dense(3, name="frozen", trainable=False),
        layers.GRU(3, name="gru", **ROWS),
        layers.Dense(3, name="last"),
    ]
    outer = [
        layers.GRU(2, name="z_gru", **ROWS),
        layers.GRU(2, name="old_gru", reset_after=False, **hard),
        layers.GRU(2, name="all_hard", activation="hard_sigmoid", use_bias=False, **hard),
        layers.LSTM(2, name="lstm_é" if version == 3 else "lstm", **hard),
        layers.LSTM(2, name="reverse", go_backwards=True),
        layers.Bidirectional(layers.LSTM(2, **hard), name="both"),
        layers.Bidirectional(layers.GRU(2, **ROWS), backward_layer=backward, name="own_backward"),
        layers.RNN(layers.LSTMCell(2), name="cell", **ROWS),
        layers.TimeDistributed(layers.Dense(2, activation="relu"), name="each_step"),
        layers.Dense(2, name="hard", activation="hard_sigmoid"),
        layers.Dense(2, name="bfloat16", use_bias=False, dtype="bfloat16"),
        *(layers.Dense(1, name=f"dense{9 - i}") for i in range(10)),
    ]
    rows = keras.Input((None, 3))
    nested = keras.Sequential([keras.Input((None, 3)), *inner], name="inner")
    model = randomise(keras.Model(rows, [layer(rows) for layer in (*outer, nested)]))
    named = {each.name: each for each in outer} | {f"inner/{each.name}": each for each in inner}
    return model, {name: np.asarray(layer(x)).astype("float32") for name, layer in named.items()}


def classifier():
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            layers.Embedding(6, 3, mask_zero=True, name="words"),
            layers.Bidirectional(layers.GRU(2), name="encoder"),
            layers.Dropout(0.5),
            layers.Dense(3, activation="softmax", name="head"),
        ]
    )
    ids = np.array([[1, 5, 2], [0, 0, 4]])
    return randomise(model), {"ids": ids, "probabilities": np.asarray(model(ids))}


def cudnn():
    """These layers need a GPU, so the outputs are from plain layers that load their weights."""
    old = keras.src.layers.rnn
    rows = keras.Input((None, 3))
    saved = old.cudnn_gru.CuDNNGRU(2, name="gru", **ROWS), old.cudnn_lstm.CuDNNLSTM(2, **ROWS)
    saved = saved[0], layers.Bidirectional(saved[1], name="lstm")
    model = randomise(keras.Model(rows, [layer(rows) for layer in saved]))
    plain = layers.GRU(2, name="gru", **ROWS), layers.Bidirectional(layers.LSTM(2, **ROWS))
    twin = keras.Model(rows, [layer(rows) for layer in plain])
    with tempfile.TemporaryDirectory() as folder:
        model.save_weights(f"{folder}/weights.h5")
        twin.load_weights(f"{folder}/weights.h5")
    return model, {"cudnn/gru": np.asarray(plain[0](x)), "cudnn/lstm": np.asarray(plain[1](x))}


with zipfile.ZipFile(FOLDER / f"keras{version}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
    expected = {"x": x}
    for make in (every_layer, classifier, *[cudnn] * (version == 2)):
        model, outputs = make()
        expected |= outputs
        for suffix in ("h5",) if make is cudnn else ("h5", "keras"):
            keep(model, f"{make.__name__}.{suffix}")
    with archive.open("expected.npz", "w") as file:
        np.savez(file, **expected)
