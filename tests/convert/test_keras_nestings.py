"""Models that Keras saves, nested, frozen and shared at random, in each of its formats.

KERAS=tf_keras runs them on Keras 2, if TensorFlow is installed.
"""

import ast
import os
import re

import numpy as np
import pytest

import seqkern as sk
from support import assert_close, optional

os.environ["KERAS_BACKEND"] = "torch"
keras, h5py = optional(os.environ.get("KERAS", "keras")), optional("h5py")
layers, from_keras = keras.layers, sk.convert.from_keras
pytestmark = pytest.mark.filterwarnings("ignore")  # Keras's own
ROWS, GATES = {"return_sequences": True}, {"recurrent_activation": "sigmoid"}
X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("f")
# All layers are 4 wide, so that no shape tells them apart.
LEAVES = [
    lambda name, bias: layers.Dense(4, use_bias=bias, name=name),
    lambda name, bias: layers.LSTM(4, use_bias=bias, name=name, **ROWS),
    lambda name, bias: layers.GRU(4, name=name, **ROWS),
    lambda name, bias: layers.TimeDistributed(layers.Dense(4, name="a"), name=name),
    lambda name, bias: layers.RNN([layers.LSTMCell(4), layers.LSTMCell(4)], name=name, **ROWS),
    lambda name, bias: layers.Bidirectional(layers.GRU(2, **ROWS), name=name),
    lambda name, bias: layers.Bidirectional(
        layers.LSTM(2, use_bias=bias, **ROWS),
        backward_layer=layers.LSTM(2, go_backwards=True, name="b", **ROWS),
        name=name,
    ),
]


def chain(parts, name, functional=False, shape=(3, 4)):
    if not functional:
        return keras.Sequential([keras.Input(shape), *parts], name=name)
    y = x = keras.Input(shape)
    for part in parts:
        y = part(y)
    return keras.Model(x, y, name=name)


def random_model(rng, name, depth, made):
    """Returns it, and its layers by the names that they must get. `made` are there to share."""
    parts, expected, names = [], {}, ["a", "b", "c", "dense"]
    for own in map(str, rng.permutation(names)[: rng.integers(1, 4)]):
        twins, draw = [each for each in made if each[0].name == own], rng.random()
        if twins and draw < 0.2:
            part, inside = twins[rng.integers(len(twins))]
        elif depth and draw < 0.65:
            part, inside = random_model(rng, own, depth - 1, made)
        elif draw < 0.7:
            dense = layers.Dense(4, name=str(rng.choice(names)))
            part = layers.TimeDistributed(chain([dense], "each", shape=(4,)), name=own)
            inside = {dense.name: dense}
        elif draw < 0.75:
            part, inside = layers.LayerNormalization(name=own), {}
        else:
            part = LEAVES[rng.integers(len(LEAVES))](own, bool(rng.integers(2)))
            inside = {"": part}
        parts.append(part)
        expected |= {f"{own}/{path}".rstrip("/"): layer for path, layer in inside.items()}
        made.append((part, inside))
    return chain(parts, name, rng.random() < 0.5), expected


def shuffle_and_freeze(rng, model):
    for weight in model.weights:
        weight.assign(rng.uniform(-0.6, 0.6, weight.shape).astype("f"))
        if rng.random() < 0.2 and keras.__name__ == "keras":
            weight.trainable = False
    for layer in model._flatten_layers():
        if rng.random() < 0.2:  # which may thaw a layer inside a frozen one
            layer.trainable = rng.random() < 0.5


def rows_of(model):
    result = model(X)
    if isinstance(model, keras.layers.Layer):
        return np.asarray(getattr(result, "detach", lambda: result)())
    return result if isinstance(model, sk.Dense) else result.y


def saved(model, path):
    """Returns None where Keras cannot write the file, as when two weights have one name."""
    try:
        model.save_weights(str(path)) if "weights" in path.name else model.save(str(path))
    except (ValueError, RuntimeError, OSError) as error:
        assert "already exists" in str(error)
        return None
    return path


def by_the_advice(path, expected):
    """Convert a file's layers, and take from Keras those that the errors say to."""
    chosen, live = None, {}
    while chosen != []:
        try:
            return from_keras(path, layers=chosen) | live, len(live)
        except ValueError as error:
            assert re.search(r"convert the layer itself", str(error)), error
            name = re.search(r"layer '(.*?)':", str(error))[1]
            live[name] = from_keras(expected[name])
            chosen = ast.literal_eval(str(error).partition("layers=")[2] or "[]")
    return live, len(live)


def test_each_layer_gets_its_own_weights_or_advice(tmp_path):
    converted = refused = 0
    for seed in range(int(os.environ.get("NESTINGS", 25))):
        model, expected = random_model(rng := np.random.default_rng(seed), "top", 2, [])
        shuffle_and_freeze(rng, model)
        rows = {name: rows_of(layer) for name, layer in expected.items()}
        for suffix in ("h5", "keras") if expected else ():
            if path := saved(model, tmp_path / f"{seed}.{suffix}"):
                found, count = by_the_advice(path, expected)
                converted, refused = converted + len(found) - count, refused + count
                assert found.keys() == expected.keys(), path
                for name, layer in found.items():
                    np.testing.assert_allclose(rows_of(layer), rows[name], 0, 1e-5, True, str(path))
    assert refused < converted / 5


def test_a_file_of_weights_alone_gives_every_cell_and_dense_layer(tmp_path):
    whole = 0
    for seed in range(int(os.environ.get("NESTINGS", 25))):
        model, expected = random_model(rng := np.random.default_rng(seed), "top", 2, [])
        shuffle_and_freeze(rng, model)
        wanted = {each.tobytes() for layer in expected.values() for each in arrays_of(layer)}
        paths = [saved(model, tmp_path / f"{seed}.{suffix}") for suffix in ("weights.h5", "h5")]
        if paths[1]:
            with h5py.File(paths[1], "r+") as file:
                del file.attrs["model_config"]
        for path in filter(None, paths if expected else ()):
            activations, found = {}, None
            while found is None:
                try:
                    found = from_keras(path, activation=activations, **GATES)
                except ValueError as error:
                    if "which directions belong together" in str(error):
                        break
                    activations[re.search(r"activation=\{'(.*?)': \.", str(error))[1]] = None
            else:
                assert {a.tobytes() for one in found.values() for a in arrays_of(one)} == wanted
                whole += 1
    assert whole > seed


def arrays_of(layer):
    """For each dense layer or cell, its direction and all its weights in their roles' order."""
    layer = from_keras(layer) if isinstance(layer, keras.layers.Layer) else layer
    for level in getattr(layer, "layers", [layer]):
        for each in level if isinstance(level, tuple) else [level]:
            weights = [w.ravel() for w in each.weights if w is not None]
            yield np.hstack([getattr(each, "reverse", 0), *weights])


class Timed(layers.LSTM):
    pass


class Block(layers.Layer):
    def build(self, shape):
        self.inner = layers.GRU(4, **ROWS)
        self.inner.build(shape)

    def call(self, x):
        return self.inner(x)


class Dense(layers.Dense):
    pass


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("make", "suffix"),
    [
        *((lambda: Timed(4, name="mine", **ROWS), each) for each in ("h5", "keras", "weights.h5")),
        *((lambda: Block(name="mine"), each) for each in ("h5", "keras")),
        *((lambda: layers.SimpleRNN(4, name="mine", **ROWS), s) for s in ("keras", "weights.h5")),
        (lambda: layers.TimeDistributed(Dense(4), name="mine"), "keras"),
        (lambda: Dense(4, name="mine"), "keras"),
    ],
)
def test_a_users_layer_is_refused_by_name(tmp_path, make, suffix, nested):
    parts = [make(), plain := layers.GRU(4, name="gru", **ROWS)]
    model = chain([chain(parts, "sequential")] if nested else parts, "top")
    path = saved(model, tmp_path / f"m.{suffix}")
    with pytest.raises(ValueError, match=r"(mine|timed|rnn)': .* is not supported") as caught:
        from_keras(path)
    others = ast.literal_eval(str(caught.value).partition("layers=")[2])
    (layer,) = from_keras(path, layers=others).values()
    assert_close(rows_of(layer), rows_of(plain))


def test_a_layer_that_is_only_called_forward_is_not_paired(tmp_path):
    pair = [layers.GRU(4, name=name, **ROWS) for name in ("forward_encoder", "decoder")]
    with h5py.File(path := saved(chain([chain(pair, "in")], "top"), tmp_path / "m.h5"), "r+") as f:
        del f.attrs["model_config"]
    with pytest.raises(ValueError, match="which directions belong together"):
        from_keras(path)


class Nameless(Block):
    def get_config(self):
        return {}


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("suffix", ["h5", "keras"])
def test_a_layer_whose_config_has_no_name_is_refused_too(tmp_path, suffix, functional):
    model = chain([Nameless(name="mine"), layers.Dense(4)], "top", functional)
    with pytest.raises(ValueError, match=r"layer '(mine|Nameless)': .* is not supported"):
        from_keras(saved(model, tmp_path / f"m.{suffix}"))


@pytest.mark.parametrize("frozen", range(3))
def test_layers_that_swapped_names_after_they_were_built(tmp_path, frozen):
    first, second = layers.Dense(4, name="a"), layers.Dense(4, name="b")
    model = chain([chain([first, second], "inner")], "top")
    for layer in (first, second)[:frozen]:
        layer.trainable = False
    for layer, name in (first, "b"), (second, "a"):
        setattr(layer, "name" if keras.__name__ == "keras" else "_name", name)
    with pytest.raises(ValueError, match="do not show which weights are its own"):
        from_keras(saved(model, tmp_path / "m.h5"))
    assert_close(from_keras(saved(model, tmp_path / "m.keras"))["inner/b"](X), rows_of(first))


@pytest.mark.parametrize("thawed", ["a", "b", "base"])
@pytest.mark.parametrize("frozen", ["base", "middle", "top"])
def test_a_layer_thawed_inside_a_frozen_model(tmp_path, frozen, thawed):
    parts = {name: layers.Dense(4, name=name) for name in "abc"}
    functional = keras.__name__ != "keras"  # Keras 2 does not save that a Sequential is frozen
    parts["base"] = chain([parts["a"], parts["b"]], "base", functional)
    parts["middle"] = chain([parts["base"], parts["c"]], "middle", functional)
    parts["top"] = chain([parts["middle"]], "top")
    parts[frozen].trainable = False
    parts[thawed].trainable = True
    converted = from_keras(saved(parts["top"], tmp_path / "m.h5"))
    assert len(converted) == 3
    for path, layer in converted.items():
        assert_close(layer(X), rows_of(parts[path[-1]]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.ConvLSTM1D(2, 1), "ConvLSTM is not supported"),
        (
            lambda: layers.TimeDistributed(layers.Bidirectional(LEAVES[4]("rnn", True))),
            "stacked cells|which directions",
        ),
    ],
)
def test_weights_alone_leave_no_recurrent_layer_out(tmp_path, make, message):
    path = saved(
        chain([make(), layers.Flatten()], "top", shape=(2, 3, 4)), tmp_path / "m.weights.h5"
    )
    with pytest.raises(ValueError, match=message):
        from_keras(path, **GATES)


@pytest.mark.skipif(keras.__name__ != "keras", reason="Keras 2 stores them under other names")
def test_the_weights_of_a_subclassed_model(tmp_path):
    class Tagger(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed, self.encoder = layers.Embedding(9, 4), layers.LSTM(4, **ROWS)
            self.head = layers.Dense(3, "relu")

        def call(self, ids):
            return self.head(self.encoder(self.embed(ids)))

    model, ids = Tagger(), np.array([[1, 5, 8]])
    expected = model.predict(ids, verbose=0)
    path = saved(model, tmp_path / "m.weights.h5")
    names = ["embed", "encoder", "head"]
    table, encoder, head = from_keras(
        path, layers=names, activation={"head": "relu"}, **GATES
    ).values()
    assert_close(head(encoder(table[ids]).y), expected)
