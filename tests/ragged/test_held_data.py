"""Masks, lengths and tensors as other libraries hand them over."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from support import assert_all_same, assert_same, disguises, optional, seeds, team_of

sizes = st.sampled_from([0, 1, 2, 7, 70])


@given(seeds, sizes, sizes, st.sampled_from([(), (0,), (3,), (2, 40)]), st.sampled_from("?Bqfd"))
def test_unpad_keeps_the_rows_of_any_mask(rng, sequences, steps, row_shape, dtype):
    padded = rng.random((sequences, steps, *row_shape))
    keep = rng.random((sequences, steps)) < rng.choice([0, 0.1, 0.5, 0.95, 1])
    expected = padded[keep], np.cumsum([0, *keep.sum(1)], dtype=np.int64)
    for mask in disguises(keep.astype(dtype)).values() if keep.size else [keep]:
        assert_all_same(sk.unpad(padded, mask=mask), expected)


def test_a_large_mask_with_true_bytes_that_are_not_1(rng):
    padded, raw = rng.random((2000, 60, 16)), rng.choice(np.uint8([0, 1, 2, 255]), (2000, 60))
    with team_of(2):
        assert_same(sk.unpad(padded, mask=raw.view(bool)).values, padded[raw != 0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, TypeError, "either lengths or mask"),
        ({"lengths": [1], "mask": [[1, 0]]}, TypeError, "not both"),
        ({"lengths": np.array([[1, 0]])}, ValueError, "as mask="),
        ({"mask": [[1], [0]]}, ValueError, r"mask must have shape \(1, 2\)"),
        ({"mask": [[0, -np.inf]]}, ValueError, r"mask\[0, 1\] = -inf"),  # an additive mask
        ({"mask": [[7, 0]]}, ValueError, r"mask\[0, 0\] = 7"),  # token ids
        ({"mask": [[1, np.nan]]}, ValueError, "nan"),
        ({"lengths": [1.5]}, TypeError, r"lengths\[0\] = 1.5"),
        ({"lengths": [np.nan]}, TypeError, "nan"),
        ({"lengths": [np.inf]}, ValueError, "inf"),
        ({"lengths": np.float16([2048])}, ValueError, "rounded"),
    ],
)
def test_bad_masks_and_lengths(arguments, error, message):
    with pytest.raises(error, match=message):
        sk.unpad([[5, 6]], **arguments)


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8"])
def test_lengths_and_offsets_may_be_whole_floats(dtype):
    lengths = np.array([3, 0, 1], dtype)
    assert sk.offsets_from_lengths(lengths).tolist() == [0, 3, 3, 4]
    assert sk.unpad(np.eye(3), lengths).values.tolist() == [1, 0, 0, 0]
    assert sk.sequence_reverse([1, 2, 3, 4], np.r_[0, lengths.cumsum()]).tolist() == [3, 2, 1, 4]


def test_bfloat16_tensors():
    torch = optional("torch")
    table = torch.linspace(-1, 1, 18).reshape(9, 2).bfloat16()
    gru, exact = sk.GRU(table[:6], table[3:]), table.float().numpy()
    assert_same(gru.with_embedding(table)([8, 1]).y, gru(exact[[8, 1]]).y)
    assert_same(sk.concat([table, table[:0]]).values, exact)
    mask = torch.ones(1, 301).bfloat16()
    assert sk.unpad(np.ones((1, 301)), mask=mask).offsets.tolist() == [0, 301]
    with pytest.raises(ValueError, match=r"= 300.0 may have been rounded.*count in integers"):
        sk.unpad(np.ones((1, 301)), mask.sum(1))
    assert sk.unpad(np.ones((1, 301)), mask.long().sum(1)).offsets.tolist() == [0, 301]


def test_the_advice_for_a_packed_sequence():
    rnn = optional("torch").nn.utils.rnn
    parts = [optional("torch").rand(length, 2) for length in (1, 3, 2)]
    packed, gru = rnn.pack_sequence(parts, enforce_sorted=False), sk.GRU(*np.ones((2, 6, 2)))
    with pytest.raises(TypeError, match="PackedSequence") as caught:
        gru(packed)
    advice = str(caught.value).partition(" with ")[2]
    names = {"unpad": sk.unpad, "pad_packed_sequence": rnn.pad_packed_sequence, "x": packed}
    assert_all_same(eval(advice, names), sk.concat(parts))


def test_concat_measures_after_any_code_of_the_callers_has_run():
    first = np.zeros((4, 2))

    class Reshapes:
        def __array__(self, dtype=None, copy=None):
            first.resize(2, 4)
            return np.ones((1, 4))

    values, offsets = sk.concat([first, Reshapes()])
    assert (values.shape, offsets.tolist()) == ((3, 4), [0, 2, 3])
