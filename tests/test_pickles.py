"""The files in pickles/ were written by released code. Add to them, but never rewrite one."""

import inspect
import multiprocessing
import pickle
import pickletools
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import seqkern as sk
from support import TESTS, arrays_in, assert_close, run_python

FOLDER = TESTS / "pickles"


def ramp(*shape):
    """Values that are exact in float32, so the same on every platform."""
    return ((np.arange(np.prod(shape)) * 7 % 17 - 8) / 16).astype(np.float32).reshape(shape)


def examples():
    weights = ramp(6, 3), ramp(6, 2), ramp(6), -ramp(6)
    options = {"reset_after": False, "update_keeps_state": False, "preactivation_clip": 0.75}
    gru = sk.GRU(*weights, **options, gate_activation="tanh", activation="relu", reverse=True)
    stack = sk.GRUStack([(sk.GRU(*weights), gru), sk.GRU(ramp(6, 4), ramp(6, 2))])
    extras = {"weight_hr": ramp(1, 2), "peephole": ramp(3, 2), "gate_activation": "hard_sigmoid"}
    lstm = sk.LSTM(ramp(8, 3), ramp(8, 1), ramp(8), **extras, batch_first=None)
    return {
        "dense": sk.Dense(ramp(2, 3), ramp(2), activation="relu", precision="int8"),
        "lstm": lstm,
        "lstm_stack": sk.LSTMStack([lstm]),
        "embedded_lstm": lstm.with_embedding(ramp(5, 3)),
        "gru": gru,
        "stack": stack,
        "embedded": stack.with_embedding(ramp(5, 3)),
        "balanced_tree": sk.CodeTree.balanced(5),
        "huffman_tree": sk.CodeTree.huffman([3, 9, 1, 3]),
        "custom_tree": sk.CodeTree.from_paths([[1], [1, 0], [1, 0]], [[0], [1, 0], [1, 1]]),
        "paths": sk.Paths([[4, 0], [1, -1]], [[1, 0], [1, -1]]),
        "sparse_rows": sk.SparseRows(np.array([0, 2]), ramp(2, 3)),
    }


def behaviour(thing):
    if isinstance(thing, sk.CodeTree):
        thing = thing.paths(np.arange(thing.num_classes))
    if isinstance(thing, sk.Paths):
        return thing.path_table, thing.path_code
    if isinstance(thing, sk.SparseRows):
        return thing
    if isinstance(thing, sk.Dense):
        return [thing(ramp(5, 3))]
    return arrays_in(thing([4, 0, 1, 1, 3] if hasattr(thing, "table") else ramp(5, 3), [0, 2, 5]))


def assert_same_behaviour(results, original):
    for got, expected in zip(results, behaviour(original), strict=True):
        assert got.dtype == expected.dtype
        assert_close(got, expected, 1e-6)


@pytest.mark.parametrize("name", examples())
@pytest.mark.skipif(np.__version__.startswith("1."), reason="NumPy 1 cannot open NumPy 2's pickles")
def test_old_pickles_open(name):
    loaded, fresh = pickle.loads((FOLDER / f"{name}.pickle").read_bytes()), examples()[name]
    assert (type(loaded), repr(loaded)) == (type(fresh), repr(fresh))
    assert_same_behaviour(behaviour(loaded), fresh)


def test_every_public_class_has_a_fixture():
    classes = {value for name in sk.__all__ if isinstance(value := getattr(sk, name), type)}
    # Results are named tuples, which pickle as they are. SparseRows is one that users keep.
    results = {each for each in classes if issubclass(each, tuple)} - {sk.SparseRows}
    assert classes - results == set(map(type, examples().values()))


@pytest.mark.parametrize("name", ["gru", "stack", "embedded", "lstm", "dense"])
def test_a_model_pickles_as_its_constructors_arguments(name):
    model = examples()[name]
    assert set(model.__getstate__()) == set(inspect.signature(type(model)).parameters)


def test_pickles_name_nothing_private():
    for thing in examples().values():
        words = [str(word) for _, word, _ in pickletools.genops(pickle.dumps(thing))]
        modules = [word for word in words if word.startswith("seqkern")]
        assert modules
        assert not any("._" in module for module in modules)


@pytest.mark.parametrize("target", sk.info()["targets"])
def test_pickles_load_under_every_target(target, tmp_path):
    file = tmp_path / "things.pickle"
    file.write_bytes(pickle.dumps([(thing, behaviour(thing)) for thing in examples().values()]))
    code = (
        "import pickle, sys, seqkern as sk, test_pickles\n"
        "for thing, results in pickle.load(open(sys.argv[1], 'rb')):\n"
        "    test_pickles.assert_same_behaviour(results, thing)\n"
        "print(sk.info()['target'])"
    )
    assert run_python("-c", code, file, SEQKERN_TARGET=target).stdout.strip() == target


def test_spawned_workers():
    things = list(examples().values())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for results, thing in zip(pool.map(behaviour, things), things, strict=True):
            assert_same_behaviour(results, thing)
