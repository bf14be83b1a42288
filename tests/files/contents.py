"""A value with everything that format version 1 can hold, and an exact comparison."""

import numpy as np

import seqkern as sk
from seqkern._immutable import Immutable
from seqkern.recurrent import LSTMState


def ramp(*shape, dtype=np.float32):
    return ((np.arange(np.prod(shape)) * 7 % 17 - 8) / 16).astype(dtype).reshape(shape)


def version_1():
    """What version_1.npz holds. Never rewrite that file: a new format gets a new one."""
    shared = {"gate_activation": "hard_sigmoid", "activation": "relu", "preactivation_clip": 0.75}
    gru_weights = ramp(6, 3), ramp(6, 2), ramp(6), -ramp(6)
    backward = sk.GRU(
        *gru_weights, reset_after=False, update_keeps_state=False, reverse=True, **shared
    )
    gru_stack = sk.GRUStack(
        [(sk.GRU(*gru_weights), backward), sk.GRU(ramp(6, 4), ramp(6, 2), precision="int8")]
    )
    lstm_weights = ramp(12, 3), ramp(12, 2), ramp(12), -ramp(12), ramp(2, 3), ramp(3, 3)
    lstm = sk.LSTM(*lstm_weights, reverse=True, precision="int16", batch_first=False, **shared)
    plain = sk.LSTM(ramp(8, 2, dtype=float), ramp(8, 2, dtype=float), batch_first=None)
    return {
        "models": [backward, gru_stack, lstm, sk.LSTMStack([plain, plain])],
        "dense": sk.Dense(ramp(2, 3), ramp(2), activation="tanh", precision="int16"),
        "embedded": (gru_stack.with_embedding(ramp(5, 3)), lstm.with_embedding(ramp(4, 3))),
        "trees": [sk.CodeTree.balanced(2**62), sk.CodeTree.huffman([3, 9, 1, 3])],
        "tuples": [
            sk.concat([[1.5], [], [2.5, 3.5]]),
            sk.to_time_major(ramp(3), [0, 1, 3]),
            sk.SparseRows(np.array([0, 2], np.int64), ramp(2, 3)),
            LSTMState(ramp(2), ramp(3)),
            backward.weights,
            plain.weights,
        ],
        "arrays": [ramp(2, 0), np.array(True), np.array(["naïve", "中"]), ramp(3, dtype="f2")],
        "plain": [None, True, -(2**70), 0.1, -np.inf, np.nan, "007", np.float32(0.1), {}, ()],
    }


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, Immutable):
        assert repr(got) == repr(expected)
        assert_same(got.__getstate__(), expected.__getstate__())
    elif isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert got.tobytes() == expected.tobytes()
    else:
        assert repr(got) == repr(expected)
        assert got == expected or expected != expected
