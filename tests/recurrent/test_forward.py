"""One conformance suite for inference, over every cell."""

import sys
import tracemalloc
from operator import itemgetter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from reference import recurrent as reference
from support import (
    arrays_in,
    assert_all_close,
    assert_all_same,
    assert_close,
    assert_same,
    cell_options,
    each_cell,
    each_form,
    floats,
    forced,
    forms,
    lengths,
    on_state,
    random_batch,
    random_layer,
    random_stack,
    random_state,
    same_bits,
    seeds,
    stack_kinds,
    team_of,
    widths,
)

flags = st.booleans()


def of_sequence(index, state):
    return on_state(itemgetter((..., index, slice(None))), state)


@given(seeds, forms, lengths, widths, widths, floats, cell_options, flags, st.integers(0, 2))
def test_a_layer_matches_the_reference(
    rng, form, lengths, inputs, hidden, dtype, options, bias, state_axes
):
    options |= {"update_keeps_state": bias} if "gru" in form else {}
    layer = random_layer(rng, form, inputs, hidden, dtype, bias, **options)
    x, offsets = random_batch(rng, lengths, inputs, dtype)
    state = random_state(rng, layer, *[len(lengths)] * (state_axes - 1)) if state_axes else None
    result = layer(x, offsets, state)
    assert {array.dtype for array in arrays_in(result)} == {np.dtype(dtype)}
    assert_all_close(result, reference.run(layer, x, offsets, state))
    assert_all_same(layer.final_state(x, offsets, state), result[1])


@given(seeds, forms, lengths, widths, widths, floats, stack_kinds, flags)
def test_a_stack_matches_the_reference(rng, form, lengths, inputs, hidden, dtype, kinds, given):
    stack = random_stack(rng, kinds, inputs, hidden, dtype, form)
    x, offsets = random_batch(rng, lengths, inputs, dtype)
    state = random_state(rng, stack, len(lengths)) if given else None
    result = stack(x, offsets, state)
    assert_all_close(result, reference.run(stack, x, offsets, state))
    assert_all_same(stack.final_state(x, offsets, state), result[1])


@same_bits
@given(seeds, forms, lengths, widths, widths, floats, cell_options)
def test_a_sequence_has_the_same_bits_however_it_is_run(
    rng, form, lengths, inputs, hidden, dtype, options
):
    layer = random_layer(rng, form, inputs, hidden, dtype, **options)
    x, offsets = random_batch(rng, [*lengths, 7], inputs, dtype)
    y, final = layer(x, offsets)
    for i, (rows, expected) in enumerate(zip(*(sk.split(a, offsets) for a in (x, y)), strict=True)):
        assert_all_same(layer(rows), (expected, of_sequence(i, final)))
    if not layer.reverse:
        assert_same(layer(x[-4:], None, layer.final_state(x[-7:-4])).y, y[-4:])
        state = layer.final_state([])
        for row in range(-7, 0):
            assert_same(arrays_in(layer.step(x[row], state, out=state))[0], y[row])


@same_bits
@pytest.mark.parametrize("hidden", [*range(1, 10), 12, 17, 20, 24, 33, 48])
@each_form
def test_a_large_batch_of_a_narrow_layer_has_the_bits_of_single_sequences(rng, form, hidden):
    stack = random_stack(rng, ["reverse"] * 2, int(rng.integers(1, 40)), hidden, form=form)
    x, offsets = random_batch(rng, rng.integers(0, 12, 300), stack.input_size)
    for state in None, random_state(rng, stack, 300):
        y, final = stack(x, offsets, state)
        assert_all_same(stack.vjp(x, offsets, state).result, (y, final))
        for i in range(0, 300, 7):
            rows = slice(*offsets[i : i + 2])
            alone = stack(x[rows], None, None if state is None else of_sequence(i, state))
            assert_all_same(alone, (y[rows], of_sequence(i, final)))


@same_bits
@given(seeds, forms, st.sampled_from([1, 2, 5, 33]), floats, cell_options, st.integers(0, 2))
def test_transposed_lanes_take_every_kind_of_call(rng, form, hidden, dtype, options, kind):
    stack = random_stack(rng, ["forward"] * 2, 3, hidden, dtype, form)
    layer = random_layer(rng, form, 3, hidden, dtype, kind > 0, **options, batch_first=False)
    table, ids = rng.standard_normal((50, 3)), rng.integers(0, 50, (30, 100))
    model, x = [(layer, table[ids]), (layer.with_embedding(table), ids), (stack, table[ids.T])][
        kind
    ]
    with forced("transposed lanes", True):
        y = model(x).y
    for i in 0, 50, 99:
        chosen = np.s_[i] if model is stack else np.s_[:, i]
        assert_same(model(x[chosen]).y, y[chosen])


@same_bits
@each_form
@pytest.mark.parametrize(
    ("lengths", "hidden", "split_products"),
    [
        ([300], 250, True),
        ([90, 0, 70, 3], 261, True),
        ([700, *[2] * 300], 40, False),
        (np.arange(400) % 23, 70, False),
        (np.arange(900) % 23, 6, False),
    ],
)
def test_threads_do_not_change_the_bits(rng, form, lengths, hidden, split_products):
    stack = random_stack(rng, ["forward"] * 2, 30, hidden, form=form)
    x, offsets = random_batch(rng, lengths, 30)
    sk.set_num_threads(1)
    y, final = stack(x, offsets)
    first = offsets[:3]
    assert_close(y[: first[-1]], reference.run(stack, x[: first[-1]], first)[0])
    for threads in (2, 3, 16):
        with team_of(threads, split_products):
            assert_same(stack(x, offsets).y, y)
        assert_all_same(stack.final_state(x, offsets), final)


@same_bits
@given(seeds, forms, lengths, widths, widths, floats, stack_kinds, st.sampled_from("bHiIqQ"))
def test_embedding_has_the_bits_of_gathering_first(
    rng, form, lengths, inputs, hidden, dtype, kinds, kind
):
    stack = random_stack(rng, kinds, inputs, hidden, dtype, form)
    table = rng.standard_normal((120, inputs))
    ids, offsets = rng.integers(0, 120, sum(lengths)).astype(kind), np.cumsum([0, *lengths])
    assert_all_same(stack.with_embedding(table)(ids, offsets), stack(table[ids], offsets))


@same_bits
@given(seeds, forms, widths, st.integers(1, 40), st.sampled_from([0, 1, 9, 200]), flags, flags)
def test_streams_have_the_bits_of_single_steps(rng, form, hidden, count, rows, stacked, embedded):
    model = random_stack(rng, ["forward"] * 2, 3, hidden, form=form)
    model = model if stacked else random_layer(rng, form, 3, hidden, reverse=embedded)
    x, streams = rng.standard_normal((rows, 3)), rng.integers(0, count, rows)
    if embedded:
        model, x = model.with_embedding(x), np.arange(rows)
    states = random_state(rng, model, count)
    expected = on_state(np.copy, states)
    y = model.step_streams(x, states, streams)
    for row, output, stream in zip(x, y, streams, strict=True):
        after = arrays_in(model.step(row, of_sequence(stream, expected)))
        assert_same(output, after[0][-1] if stacked else after[0])
        for array, value in zip(arrays_in(expected), after, strict=True):
            array[..., stream, :] = value
    assert_all_same(states, expected)


@same_bits
@each_cell
@pytest.mark.parametrize("stacked", [False, True])
def test_calls_without_offsets(rng, form, stacked):
    model = random_stack(rng, ["forward"] * 2, 3, 5, form=form)
    model = model if stacked else model.layers[0]
    table, ids = rng.standard_normal((9, 3)), rng.integers(0, 9, (4, 6))
    y, final = model(table[ids.ravel()], range(0, 25, 6))
    for run, x in ((model, table[ids]), (model.with_embedding(table), ids)):
        assert_all_same(run(x), (y.reshape(4, 6, 5), final))
        assert_all_same(run(x[1])[1], of_sequence(1, final))
        before = run.final_state(x[:, :-1])
        assert_all_same(run.step(x[1, -1], of_sequence(1, before)), of_sequence(1, final))
        assert_all_same(run.step(x[:, -1], before), final)
        assert run.step(x[:, -1], before, out=before) is before
        assert_all_same(before, final)
        assert_all_same(run(x[:, :0], None, final)[1], final)
        assert run([], [0]).y.shape == run([]).y.shape == (0, 5)


@same_bits
@given(seeds, forms, stack_kinds, st.sampled_from([0, 1, 3, 70]), st.integers(0, 5))
def test_time_major_input(rng, form, kinds, sequences, steps):
    seed, x = rng.integers(99), rng.standard_normal((sequences, steps, 3))
    first, other = (
        random_stack(np.random.default_rng(seed), kinds, 3, 5, form=form, batch_first=flag)
        for flag in (True, False)
    )
    y, final = other(x.swapaxes(0, 1))
    assert_all_same((y.swapaxes(0, 1), final), first(x))


@each_form
@pytest.mark.parametrize("sequences", [1, 100])
def test_no_input_columns(rng, form, sequences):
    layer, (x, offsets) = random_layer(rng, form, 0, 5), random_batch(rng, [3] * sequences, 0)
    assert_all_close(layer(x, offsets), reference.run(layer, x, offsets))


@each_cell
def test_countless_rows_of_no_width_are_refused(rng, form):
    stack, x = random_stack(rng, ["both"] * 2, 0, 16, form=form), np.empty((2**60, 0), np.float32)
    for call in stack, stack.final_state, stack.vjp, stack.with_embedding:
        with pytest.raises(MemoryError):
            call(x)


@each_form
@pytest.mark.parametrize("hidden", [5, 20])
def test_nan_stays_in_its_sequence(rng, form, hidden):
    layer = random_layer(rng, form, 4, hidden, activation="relu")
    x, offsets = random_batch(rng, [9] + [3] * 200, 4)
    clean = layer(x, offsets)
    x[2], x[4] = np.inf, np.nan
    y, final = layer(x, offsets)
    assert np.isnan(y[4:9]).all()
    assert_same(np.delete(y, range(2, 9), 0), np.delete(clean.y, range(2, 9), 0))
    assert_all_same(*(of_sequence(slice(1, None), each) for each in (final, clean[1])))


@pytest.mark.parametrize(("cell", "gates"), [(sk.GRU, 3), (sk.LSTM, 4)])
@pytest.mark.parametrize("hidden", [3, 16, 19])
def test_a_zero_state_does_not_hide_a_bad_weight(cell, gates, hidden):
    for place in ((0, 0), (-1, -1)):
        weight_hh = np.ones((gates * hidden, hidden))
        weight_hh[place] = np.inf
        layer = cell(np.ones((gates * hidden, 1)), weight_hh)
        for sequences in 1, 100:
            assert np.isnan(layer(np.ones((sequences, 1, 1))).y).sum() == sequences


@each_cell
def test_final_state_takes_no_memory_per_row(rng, form):
    stack, x = random_stack(rng, ["forward"] * 3, 2, 16, form=form), np.zeros((200_000, 2), "f")
    tracemalloc.start()
    stack.final_state(x, [0, 150_000, 200_000])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000
    # The engine's own scratch memory is counted, but for blocks of up to 4 MB on Windows.
    assert peak > 10_000 or sys.platform == "win32"


@same_bits
@each_cell
@pytest.mark.parametrize("ragged", [True, False])
def test_a_stack_of_mixed_directions_stores_rows_by_group(rng, form, ragged):
    sk.set_num_threads(2)
    stack = random_stack(rng, ["both", "reverse"], 1, 32, form=form)
    x, offsets = random_batch(rng, rng.integers(0, 20, 30_000) if ragged else [10] * 30_000, 1)
    arguments = (x, offsets) if ragged else (x.reshape(-1, 10, 1), None)
    state = random_state(rng, stack, 30_000)
    expected = stack.vjp(*arguments, state).result
    assert_same(stack(*arguments, state).y, expected.y)
    tracemalloc.start()
    final = stack.final_state(*arguments, state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_all_same(final, expected[1])
    assert peak - sum(array.nbytes for array in arrays_in(final)) < expected.y.nbytes / 3


def test_an_embedded_stack_finds_each_group_of_sequences_its_tokens(rng):
    """A batch this large goes through a bidirectional stack a group of sequences at a time."""
    sk.set_num_threads(1)
    stack, table = random_stack(rng, ["both"] * 2, 7, 32), rng.standard_normal((50, 7), np.float32)
    ids = rng.integers(0, 50, (1000, 40))
    offsets = np.arange(0, ids.size + 1, 40)
    got = stack.with_embedding(table)(ids.ravel(), offsets)
    assert_close(got.y, stack(table[ids.ravel()], offsets).y)
