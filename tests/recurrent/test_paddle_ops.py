import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from reference import recurrent as reference
from support import (
    ACTIVATIONS,
    assert_close,
    assert_same,
    floats,
    golden,
    random_batch,
    random_gru,
    seeds,
)

OPTIONS = ("gate_activation", "activation", "origin_mode")
# Few rows read wide weights in place; more rows, or narrow weights, make panels.
few_lengths = st.lists(st.integers(0, 3), max_size=4)
widths = st.sampled_from([1, 3, 8, 17, 70, 96, 100, 131])


@golden("gru_unit")
def test_gru_unit_matches_paddle(case):
    arrays = case["input"], case["hidden_prev"], case["weight"], case.get("bias")
    options = {name: case[name] for name in OPTIONS}
    result = sk.gru_unit(*arrays, **options)
    for name, got in result._asdict().items():
        assert got.dtype == case[name].dtype
        assert_close(got, case[name])
    numbers = {name: ACTIVATIONS.index(case[name]) for name in OPTIONS[:2]}
    assert_same(sk.gru_unit(*arrays, **options | numbers).hidden, result.hidden)


@golden("gru")
def test_dynamic_gru_matches_paddle(case):
    arrays = case["input"], case["offsets"], case["weight"], case.get("bias"), case.get("h0")
    options = {name: case[name] for name in (*OPTIONS, "is_reverse")}
    assert_close(sk.dynamic_gru(*arrays, **options), case["hidden"])


@golden("search_grnn")
def test_search_grnn_matches_paddle(case):
    assert_close(sk.search_grnn(case["x"], case["offsets"], case["wi"], case["wh"]), case["out"])


@given(seeds, few_lengths, widths, widths, floats)
def test_search_grnn_matches_reference(rng, lengths, inputs, hidden, dtype):
    gru = random_gru(rng, inputs, hidden, dtype, bias=False)
    x, offsets = random_batch(rng, lengths, inputs, dtype)
    wi, wh = (w.reshape(3, hidden, -1)[[2, 0, 1]] for w in gru.weights[:2])
    assert_close(sk.search_grnn(x, offsets, wi, wh), reference.run(gru, x, offsets)[0])


@given(seeds, few_lengths, widths, floats, st.booleans())
def test_dynamic_gru_and_gru_unit_match_reference(rng, lengths, hidden, dtype, origin_mode):
    u, c = random_gru(rng, 1, hidden, dtype).weights[1::2]
    swap = np.arange(3 * hidden).reshape(3, -1)[[1, 0, 2]].ravel()
    identity = np.eye(3 * hidden, dtype=dtype)[swap]
    gru = sk.GRU(identity, u, None, c, reset_after=False, update_keeps_state=origin_mode)
    weight = np.concatenate([block.T.ravel() for block in np.split(u[swap], [2 * hidden])])
    paddle = {"weight": weight.reshape(hidden, -1), "bias": c[swap], "origin_mode": origin_mode}
    x, offsets = random_batch(rng, lengths, 3 * hidden, dtype)
    assert_close(sk.dynamic_gru(x, offsets, **paddle), reference.run(gru, x, offsets)[0])
    h = rng.standard_normal((len(x), hidden)).astype(dtype)
    assert_close(sk.gru_unit(x, h, **paddle).hidden, reference.run(gru, x, range(len(x) + 1), h)[0])


@pytest.mark.parametrize("lengths", [[3] + [0] * 10, [2] + [0] * 60, [0, 0], []])
def test_more_sequences_than_rows(rng, lengths):
    x, offsets = random_batch(rng, lengths, 6)
    wi, wh, weight = (rng.standard_normal(shape) for shape in [(3, 4, 6), (3, 4, 4), (2, 6)])
    whole = [0, len(x)]
    assert_same(sk.search_grnn(x, offsets, wi, wh), sk.search_grnn(x, whole, wi, wh))
    assert_same(sk.dynamic_gru(x, offsets, weight), sk.dynamic_gru(x, whole, weight))
    assert sk.search_grnn(x, offsets, wi, wh).shape == (len(x), 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": np.zeros((2, 5))}, r"input must have shape \(rows, 6\)"),
        ({"hidden_prev": np.zeros((3, 2))}, "hidden_prev has 3 rows"),
        ({"weight": np.zeros((6, 2))}, r"weight must have shape \(H, 3H\)"),
        ({"bias": np.zeros((6, 1))}, "bias must have shape"),
        ({"activation": 4}, "activation must be one of"),
        ({"gate_activation": True}, "gate_activation must be one of"),
        ({"origin_mode": "False"}, "origin_mode must be True or False"),
    ],
)
def test_bad_gru_unit_arguments(changes, message):
    good = {"input": np.zeros((2, 6)), "hidden_prev": np.zeros((2, 2)), "weight": np.zeros((2, 6))}
    with pytest.raises(ValueError, match=message):
        sk.gru_unit(**good | changes)


def test_bad_sequence_arguments():
    with pytest.raises(ValueError, match="wi must have shape"):
        sk.search_grnn(np.zeros((2, 5)), [0, 2], np.zeros((3, 5, 4)), np.zeros((3, 4, 4)))
    with pytest.raises(ValueError, match="wh must have shape"):
        sk.search_grnn(np.zeros((2, 5)), [0, 2], np.zeros((3, 4, 5)), np.zeros((12, 4)))
    with pytest.raises(ValueError, match="h0 must have shape"):
        sk.dynamic_gru(np.zeros((2, 6)), [0, 2], np.zeros((2, 6)), h0=np.zeros((2, 2)))
