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
    forms,
    golden,
    lengths,
    on_state,
    optional,
    random_batch,
    random_layer,
    random_stack,
    random_state,
    run_code,
    same_bits,
    seeds,
    stack_kinds,
    team_of,
    widths,
)


def check_against_paddle(case, offsets, h0_name):
    hidden = len(case["weight"])
    swap = np.arange(3 * hidden).reshape(3, -1)[[1, 0, 2]].ravel()
    gates, candidate = np.split(case["weight"].ravel(), [2 * hidden * hidden])
    gru = sk.GRU(
        np.eye(3 * hidden, dtype=gates.dtype)[swap],
        np.vstack([gates.reshape(hidden, -1).T, candidate.reshape(hidden, -1).T])[swap],
        case["bias"][0, swap] if "bias" in case else None,
        reset_after=False,
        update_keeps_state=case["origin_mode"],
        gate_activation=case["gate_activation"],
        activation=case["activation"],
        reverse=case.get("is_reverse", False),
    )
    grads = gru.vjp(case["input"], offsets, case.get(h0_name)).backward(case["grad_hidden"])
    blocks = np.split(grads.weight_hh[swap], [2 * hidden])
    assert_close(grads.x, case["grad_input"])
    assert_close(np.concatenate([b.T.ravel() for b in blocks]), case["grad_weight"].ravel())
    assert grads.bias_hh is None
    assert (grads.bias_ih is None, grads.h0 is None) == ("bias" not in case, h0_name not in case)
    if "bias" in case:
        assert_close(grads.bias_ih[swap], case["grad_bias"][0])
    if h0_name in case:
        assert_close(grads.h0, case[f"grad_{h0_name}"])


@golden("gru")
def test_gradients_match_paddles_gru(case):
    check_against_paddle(case, case["offsets"], "h0")


@golden("gru_unit")
def test_gradients_match_paddles_gru_unit(case):
    check_against_paddle(case, range(len(case["input"]) + 1), "hidden_prev")


def like(rng, result):
    y, state = result
    return rng.standard_normal(y.shape), on_state(lambda a: rng.standard_normal(a.shape), state)


@given(seeds, forms, lengths, widths, widths, cell_options, st.booleans())
def test_gradients_match_finite_differences(rng, form, lengths, inputs, hidden, options, shared):
    options |= {"update_keeps_state": shared} if "gru" in form else {}
    layer = random_layer(rng, form, inputs, hidden, np.float64, **options)
    x, offsets = random_batch(rng, lengths, inputs, np.float64)
    state = random_state(rng, layer, *[len(lengths)] * (not shared))
    result, backward = layer.vjp(x, offsets, state)
    assert_all_same(result, layer(x, offsets, state))
    upstream, weights = like(rng, result), [w if w is None else w.copy() for w in layer.weights]
    pairs = zip(arrays_in([x, state, weights]), arrays_in(backward(*upstream)), strict=True)
    for array, gradient in pairs:
        assert gradient.shape == array.shape
        # A step this small is unlikely to cross a kink of relu or of the clip.
        start, direction, ends = array.copy(), 1e-8 * rng.standard_normal(array.shape), []
        for sign in (1, -1, 0):
            array[:] = start + sign * direction
            ends.append(arrays_in(layer.with_weights(*weights)(x, offsets, state)))
        parts = zip(*ends[:2], arrays_in(upstream), strict=True)
        change = sum(((a - b) * u).sum() for a, b, u in parts) / 2
        assert (gradient * direction).sum() == pytest.approx(change, rel=1e-5, abs=5e-13)


@given(seeds, st.sampled_from(["gru", "lstm", "projected"]), widths, widths, st.booleans())
def test_results_and_gradients_match_pytorch(rng, kind, inputs, hidden, both_ways):
    torch, rnn = optional("torch"), optional("torch.nn.utils.rnn")
    module = (torch.nn.GRU if kind == "gru" else torch.nn.LSTM)(
        inputs, hidden + 1, 2, bidirectional=both_ways, dtype=torch.float64,
        **{"proj_size": (hidden + 1) // 2} if kind == "projected" else {},
    )  # fmt: skip
    stack = sk.convert.from_torch(module)
    x, offsets = random_batch(rng, rng.integers(1, 7, 9), inputs, np.float64)
    state = random_state(rng, stack, 9)
    result, backward = stack.vjp(x, offsets, state)
    upstream = like(rng, result)

    given = [on_state(lambda a: torch.tensor(a, requires_grad=True), each) for each in (x, state)]
    parts = given[0].split(np.diff(offsets).tolist())
    y, final = module(rnn.pack_sequence(parts, enforce_sorted=False), given[1])
    outputs = [torch.cat(rnn.unpack_sequence(y)), *arrays_in(final)]
    expected = torch.autograd.grad(
        outputs,
        [*arrays_in(given), *module.parameters()],
        [*map(torch.tensor, arrays_in(upstream))],
    )
    assert_all_close(result, [each.detach().numpy() for each in outputs], 1e-10)
    assert_all_close(backward(*upstream), [each.numpy() for each in expected], 1e-10)


@given(seeds, forms, lengths, widths, widths, floats, stack_kinds)
def test_a_stack_chains_its_layers_gradients(rng, form, lengths, inputs, hidden, dtype, kinds):
    stack = random_stack(rng, kinds, inputs, hidden, dtype, form)
    x, offsets = random_batch(rng, lengths, inputs, dtype)
    state = random_state(rng, stack, len(lengths))
    result, backward = stack.vjp(x, offsets, state)
    assert_all_close(result, reference.run(stack, x, offsets, state))
    grad_y, grad_state = like(rng, result)
    got = backward(grad_y, grad_state)

    levels, index = [], 0
    for level in stack.layers:
        levels.append({})
        for layer in level if isinstance(level, tuple) else [level]:
            exact = layer.with_weights(
                *(w if w is None else w.astype(float) for w in layer.weights)
            )
            levels[-1][index] = exact.vjp(x, offsets, on_state(itemgetter(index), state))
            index += 1
        x = np.hstack([result.y for result, _ in levels[-1].values()])
    for level in reversed(levels):
        sides, grad_y = np.split(grad_y, len(level), axis=1), 0
        for (index, (_, back)), side in zip(level.items(), sides, strict=True):
            grad_x, *expected = back(side, on_state(itemgetter(index), grad_state))
            assert_all_close([on_state(itemgetter(index), got[1]), got.weights[index]], expected)
            grad_y += grad_x
    assert_close(got.x, grad_y)


@each_form
@pytest.mark.parametrize(
    ("lengths", "inputs", "hidden", "split_products"),
    [
        ([300], 32, 192, True),
        ([90, 0, 7], 5, 261, True),
        ([3], 99, 400, True),
        (np.arange(400) % 23, 16, 48, False),
        (np.arange(900) % 23, 5, 7, False),
    ],
)
def test_threads_agree_and_runs_repeat(rng, form, lengths, inputs, hidden, split_products):
    layer = random_layer(rng, form, inputs, hidden, np.float64)
    x, offsets = random_batch(rng, lengths, inputs)
    result, backward = layer.vjp(x, offsets, random_state(rng, layer))
    sk.set_num_threads(1)
    expected = backward(*result)
    for threads in (2, 3, 16):
        with team_of(threads, split_products):
            got = backward(*result)
        # A team that splits products may disband at any moment, and leave the rest to one thread.
        (assert_all_same if split_products else assert_all_close)(got, expected)
        assert_all_same(backward(*result), got)


@each_form
def test_gradients_are_those_at_the_values_of_the_call(rng, form):
    stack = random_stack(rng, ["both", "forward"], 3, 5, form=form)
    (x, offsets), state = random_batch(rng, [4, 0, 2], 3), random_state(rng, stack, 3)
    result, backward = stack.vjp(x, offsets, state)
    upstream = like(rng, result)
    expected = backward(*upstream)
    for array in arrays_in([x, offsets, state, result]):
        array.shape = -1
        array[:] = 99
    assert_all_same(backward(*upstream), expected)


@each_cell
def test_shapes_follow_the_arguments(rng, form):
    layer, x = random_layer(rng, form, 3, 5, bias=False), rng.standard_normal((4, 6, 3))
    grad = random_state(rng, layer, 4)
    ragged = layer.vjp(x.reshape(24, 3), range(0, 25, 6)).backward(None, grad)
    dense = layer.vjp(x).backward(None, grad)
    assert_same(dense.x, ragged.x.reshape(x.shape))
    assert dense[1] is dense.bias_ih is dense.bias_hh is None
    assert_close(layer.vjp(x[2]).backward(None, on_state(itemgetter(2), grad)).x, dense.x[2])
    assert not layer.vjp(x).backward().weight_hh.any()
    time_major = type(layer)(*layer.weights, batch_first=False)
    assert_same(time_major.vjp(x.swapaxes(0, 1)).backward(None, grad).x, dense.x.swapaxes(0, 1))
    with pytest.raises(ValueError, match=r"grad_y must have shape \(4, 6, 5\)"):
        layer.vjp(x).backward(np.ones((24, 5)))


@each_form
def test_an_empty_sequence_passes_its_gradient_on(rng, form):
    layer = random_layer(rng, form, 1, 2)
    grad = random_state(rng, layer, 3)
    got = layer.vjp([[1]], [0, 0, 1, 1], random_state(rng, layer, 3)).backward(None, grad)[1]
    assert_all_same(*(on_state(lambda a: a[::2], each) for each in (got, grad)))


@each_form
@pytest.mark.parametrize("hidden", [5, 20])
def test_nan_stays_in_its_sequence(rng, form, hidden):
    layer, (x, offsets) = random_layer(rng, form, 3, hidden), random_batch(rng, [4] * 90, 3)
    x[5] = np.nan
    (y, _), backward = layer.vjp(x, offsets, random_state(rng, layer, 90))
    grads = backward(np.ones_like(y))
    assert np.flatnonzero(np.isnan(grads.x).any(axis=1)).tolist() == [4, 5, 6, 7]
    for grad in arrays_in(grads[1]):
        assert np.flatnonzero(np.isnan(grad).any(axis=1)).tolist() == [1]


def test_long_sums_stay_accurate():
    # Adding two million equal terms one by one in float32 would be off by percents.
    gru, x = sk.GRU(*np.zeros((2, 3, 1), np.float32), np.zeros(3)), np.ones((2_000_000, 1, 1))
    grads = gru.vjp(x).backward(x * 0.2)
    np.testing.assert_allclose([grads.bias_ih[2], grads.weight_ih[2, 0]], 200_000, rtol=1e-5)


@pytest.mark.parametrize(("form", "numbers"), [("gru", 5), ("lstm", 6)])
def test_how_many_numbers_are_saved_per_unit_and_row(rng, form, numbers):
    stack = random_stack(rng, ["both", "both"], 3, 20, form=form)
    x = np.zeros((5000, 3), np.float32)
    tracemalloc.start()
    backward = stack.vjp(x).backward
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 1.01 * 4 * 5000 * numbers * 20 * 4 + x.nbytes
    assert backward().x.shape == x.shape


@same_bits
def test_gradients_keep_their_bits_when_fewer_threads_come():
    code = """
        import numpy as np, seqkern as sk, zlib
        sk.set_num_threads(3)
        rng = np.random.default_rng(0)
        for shape in (300, 9, 32), (1, 200, 200):
            gru = sk.GRU(*rng.normal(0, 0.1, (2, 3 * shape[2], shape[2])))
            x = rng.normal(size=shape)
            print([zlib.crc32(g) for g in gru.vjp(x).backward(x) if g is not None])
    """
    assert run_code(code).stdout == run_code(code, OMP_THREAD_LIMIT="2").stdout
