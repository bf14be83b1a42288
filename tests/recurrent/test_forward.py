import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from reference import gru as reference
from support import (
    assert_close,
    assert_same,
    cell_options,
    disguises,
    floats,
    lengths,
    random_batch,
    random_gru,
    random_stack,
    same_bits,
    seeds,
    stack_kinds,
    widths,
)


@given(seeds, lengths, widths, widths, floats, cell_options, st.booleans(), st.integers(0, 2))
def test_gru_matches_reference(rng, lengths, inputs, hidden, dtype, options, bias, h0_axes):
    gru = random_gru(rng, inputs, hidden, dtype, bias, **options)
    x, offsets = random_batch(rng, lengths, inputs, dtype)
    h0 = rng.uniform(-1, 1, (len(lengths), hidden)[-h0_axes:]).astype(dtype) if h0_axes else None
    result = gru(x, offsets, h0)
    for got, expected in zip(result, reference.run(gru, x, offsets, h0), strict=True):
        assert got.dtype == dtype
        assert_close(got, expected)
    assert_same(gru.final_state(x, offsets, h0), result.h)


@given(seeds, lengths, widths, widths, floats, stack_kinds, st.booleans())
def test_stack_matches_reference(rng, lengths, inputs, hidden, dtype, kinds, with_h0):
    stack = random_stack(rng, kinds, inputs, hidden, dtype)
    x, offsets = random_batch(rng, lengths, inputs, dtype)
    shape = len(kinds) + kinds.count("both"), len(lengths), hidden
    h0 = rng.uniform(-1, 1, shape).astype(dtype) if with_h0 else None
    result = stack(x, offsets, h0)
    for got, expected in zip(result, reference.run_stack(stack, x, offsets, h0), strict=True):
        assert_close(got, expected)
    assert_same(stack.final_state(x, offsets, h0), result.h)


@same_bits
@given(seeds, lengths, widths, widths, floats, cell_options)
def test_a_sequence_has_the_same_bits_however_it_is_run(
    rng, lengths, inputs, hidden, dtype, options
):
    gru = random_gru(rng, inputs, hidden, dtype, **options)
    x, offsets = random_batch(rng, [*lengths, 7], inputs, dtype)
    y, h = gru(x, offsets)
    for rows, expected, last in zip(sk.split(x, offsets), sk.split(y, offsets), h, strict=True):
        assert_same(gru(rows).y, expected)
        assert_same(gru(rows).h, last)
    if not gru.reverse:
        assert_same(gru(x[-4:], h0=gru.final_state(x[-7:-4])).y, y[-4:])
        state = np.zeros(hidden, dtype)
        for row in range(-7, 0):
            assert_same(gru.step(x[row], state, out=state), y[row])


@same_bits
@pytest.mark.parametrize("reset_after", [True, False])
@pytest.mark.parametrize(
    ("lengths", "hidden"),
    [
        ([300], 200),  # a crew
        ([90, 0, 70, 3], 261),
        ([700, *[2] * 300], 40),
        (np.arange(400) % 23, 100),
        ([5] * 131, 128),
    ],
)
def test_threads_do_not_change_the_bits(rng, lengths, hidden, reset_after):
    stack = random_stack(rng, ["forward"] * 2, 30, hidden, reset_after=reset_after)
    x, offsets = random_batch(rng, lengths, 30)
    sk.set_num_threads(1)
    y, h = stack(x, offsets)
    assert_close(y, reference.run_stack(stack, x, offsets)[0])
    for threads in (2, 3, 16):
        sk.set_num_threads(threads)
        assert_same(stack(x, offsets).y, y)
        assert_same(stack.final_state(x, offsets), h)


@same_bits
@given(seeds, lengths, widths, widths, floats, stack_kinds, st.sampled_from("bHiIqQ"))
def test_embedding_has_the_bits_of_gathering_first(
    rng, lengths, inputs, hidden, dtype, kinds, kind
):
    stack = random_stack(rng, kinds, inputs, hidden, dtype)
    table = rng.standard_normal((120, inputs))
    ids, offsets = rng.integers(0, 120, sum(lengths)).astype(kind), np.cumsum([0, *lengths])
    model = stack.with_embedding(table)
    for got, expected in zip(model(ids, offsets), stack(table[ids], offsets), strict=True):
        assert_same(got, expected)


@same_bits
@pytest.mark.parametrize("stacked", [False, True])
def test_calls_without_offsets(rng, stacked):
    model = random_stack(rng, ["forward"] * 2, 3, 5) if stacked else random_gru(rng, 3, 5)
    table, ids = rng.standard_normal((9, 3)), rng.integers(0, 9, (4, 6))
    y, h = model(table[ids.ravel()], range(0, 25, 6))
    for run, x in ((model, table[ids]), (model.with_embedding(table), ids)):
        assert_same(run(x).y, y.reshape(4, 6, 5))
        assert_same(run(x).h, h)
        assert_same(run(x[1]).h, h[..., 1, :])
        before = run.final_state(x[:, :-1])
        assert_same(run.step(x[1, -1], before[..., 1, :]), h[..., 1, :])
        assert_same(run.step(x[:, -1], before), h)
        assert run.step(x[:, -1], before, out=before) is before
        assert_same(before, h)
        assert_same(run(x[:, :0], h0=h).h, h)
        assert run([], [0]).y.shape == run([]).y.shape == (0, 5)


def test_no_input_columns(rng):
    gru, x = random_gru(rng, 0, 5), np.zeros((3, 0))
    assert_close(gru(x).y, reference.run(gru, x, [0, 3])[0])


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nan_stays_in_its_sequence(rng, poison):
    gru = random_gru(rng, 4, 5, activation="relu")
    x, offsets = random_batch(rng, [9] + [3] * 200, 4)
    clean = gru(x, offsets)
    x[2] = poison
    y, h = gru(x, offsets)
    assert np.isnan(y[3:9]).all()
    assert_same(np.delete(y, range(2, 9), 0), np.delete(clean.y, range(2, 9), 0))
    assert_same(h[1:], clean.h[1:])


@pytest.mark.parametrize("hidden", [3, 16, 19])
def test_a_zero_state_does_not_hide_a_bad_weight(hidden):
    for place in ((0, 0), (-1, -1)):
        weight_hh = np.ones((3 * hidden, hidden))
        weight_hh[place] = np.inf
        assert np.isnan(sk.GRU(np.ones((3 * hidden, 1)), weight_hh)([[1.0]]).y).sum() == 1


def test_any_memory_layout_gives_the_same_result(rng, tmp_path):
    gru = random_gru(rng, 3, 5)
    (x, offsets), h0 = random_batch(rng, [4, 2], 3), rng.standard_normal((2, 5))
    np.save(tmp_path / "x.npy", x)
    expected = gru(x, offsets, h0).y
    for held in (x.tolist(), x.astype("g"), np.load(tmp_path / "x.npy", mmap_mode="r")):
        assert_same(gru(held, offsets, h0.tolist()).y, expected)
    for name in disguises(x):
        model = sk.GRU(*(disguises(w)[name] for w in gru.weights))
        assert_same(model(*(disguises(a)[name] for a in (x, offsets, h0))).y, expected)


@pytest.mark.parametrize(
    ("kinds", "dtype"), [("ee", "f4"), ("ff", "f4"), ("fd", "f8"), ("bb", "f8"), ("qf", "f8")]
)
def test_the_weight_matrices_set_the_type(kinds, dtype):
    gru = sk.GRU(np.ones((3, 1), kinds[0]), np.ones((3, 1), kinds[1]), np.ones(3))
    assert gru.dtype == gru([[1]]).y.dtype == gru.weights.bias_ih.dtype == dtype


def test_a_gru_is_immutable():
    weight = np.ones((3, 1))
    gru = sk.GRU(weight, weight)
    before = gru([[1.0]]).y
    weight[:] = 7
    assert_same(gru([[1.0]]).y, before)
    assert (gru.weights.weight_ih == 1).all()
    with pytest.raises(ValueError, match="WRITEABLE"):
        gru.weights.weight_ih.flags.writeable = True
    for name in ("reverse", "weights", "hidden_size", "other"):
        with pytest.raises(AttributeError):
            setattr(gru, name, 1)


@given(seeds, cell_options)
def test_copies_keep_weights_and_options(rng, options):
    gru, x = random_gru(rng, 2, 3, **options), rng.standard_normal((4, 2))
    assert {name: getattr(gru, name) for name in options} == options
    assert_same(gru.with_weights(*gru.weights)(x).y, gru(x).y)
    for model, rows in ((gru, x), (sk.GRUStack([gru]), x), (gru.with_embedding(x), [3, 0])):
        for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
            assert_same(twin(rows).y, model(rows).y)


def test_final_state_takes_no_memory_per_row(rng):
    stack, x = random_stack(rng, ["forward"] * 3, 2, 16), np.zeros((200_000, 2), np.float32)
    tracemalloc.start()
    stack.final_state(x, [0, 150_000, 200_000])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000


@same_bits
@pytest.mark.parametrize("ragged", [True, False])
def test_a_stack_of_mixed_directions_stores_rows_by_group(rng, ragged):
    sk.set_num_threads(2)
    stack = random_stack(rng, ["both", "reverse"], 1, 32)
    x, offsets = random_batch(rng, rng.integers(0, 20, 30_000) if ragged else [10] * 30_000, 1)
    arguments = (x, offsets) if ragged else (x.reshape(-1, 10, 1), None)
    h0 = rng.standard_normal((3, 30_000, 32), np.float32)
    expected = stack.vjp(*arguments, h0).result
    assert_same(stack(*arguments, h0).y, expected.y)
    tracemalloc.start()
    h = stack.final_state(*arguments, h0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_same(h, expected.h)
    assert peak - h.nbytes < expected.y.nbytes / 3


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
