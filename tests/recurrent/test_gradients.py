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
    floats,
    golden,
    lengths,
    random_batch,
    random_gru,
    random_stack,
    run_code,
    same_bits,
    seeds,
    stack_kinds,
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


@given(seeds, lengths, widths, widths, cell_options, st.integers(1, 2))
def test_gradients_match_finite_differences(rng, lengths, inputs, hidden, options, h0_axes):
    gru = random_gru(rng, inputs, hidden, np.float64, **options)
    x, offsets = random_batch(rng, lengths, inputs, np.float64)
    h0 = rng.uniform(-1, 1, (len(lengths), hidden)[-h0_axes:])
    result, backward = gru.vjp(x, offsets, h0)
    upstream = [rng.standard_normal(part.shape) for part in result]
    for got, expected in zip(result, gru(x, offsets, h0), strict=True):
        assert_same(got, expected)
    arguments = [x, h0, *gru.weights]
    for index, gradient in enumerate(backward(*upstream)):
        assert gradient.shape == arguments[index].shape
        # A step this small is unlikely to cross a kink of relu or of the clip.
        direction, totals = 1e-8 * rng.standard_normal(gradient.shape), []
        for sign in (1, -1):
            moved = [a + sign * direction if i == index else a for i, a in enumerate(arguments)]
            outputs = gru.with_weights(*moved[2:])(moved[0], offsets, moved[1])
            totals.append(outputs)
        change = sum(((a - b) * u).sum() for a, b, u in zip(*totals, upstream, strict=True)) / 2
        assert (gradient * direction).sum() == pytest.approx(change, rel=1e-5, abs=2e-13)


@given(seeds, lengths, widths, widths, floats, stack_kinds)
def test_a_stack_chains_its_layers_gradients(rng, lengths, inputs, hidden, dtype, kinds):
    stack = random_stack(rng, kinds, inputs, hidden, dtype)
    x, offsets = random_batch(rng, lengths, inputs, dtype)
    h0 = rng.uniform(-1, 1, (len(kinds) + kinds.count("both"), len(lengths), hidden))
    (y, h), backward = stack.vjp(x, offsets, h0)
    assert_close(y, reference.run_stack(stack, x, offsets, h0)[0])
    grad_y, grad_h = rng.standard_normal(y.shape), rng.standard_normal(h.shape)
    got = backward(grad_y, grad_h)

    levels, index = [], 0
    for layer in stack.layers:
        levels.append({})
        for gru in layer if isinstance(layer, tuple) else [layer]:
            exact = gru.with_weights(*(w.astype(np.float64) for w in gru.weights))
            levels[-1][index] = exact.vjp(x, offsets, h0[index])
            index += 1
        x = np.hstack([result.y for result, _ in levels[-1].values()])
    for level in reversed(levels):
        sides, grad_y = np.split(grad_y, len(level), axis=1), 0
        for (index, (_, back)), side in zip(level.items(), sides, strict=True):
            grad_x, *expected = back(side, grad_h[index])
            for a, b in zip((got.h0[index], *got.weights[index]), expected, strict=True):
                assert_close(a, b)
            grad_y += grad_x
    assert_close(got.x, grad_y)


@pytest.mark.parametrize("reset_after", [True, False])
@pytest.mark.parametrize(
    ("lengths", "inputs", "hidden"),
    [
        ([300], 32, 192),
        ([90, 0, 7], 5, 261),
        ([3], 99, 400),
        (np.arange(400) % 23, 16, 48),
        ([0], 8, 8),
    ],
)
def test_threads_agree_and_runs_repeat(rng, lengths, inputs, hidden, reset_after):
    gru = random_gru(rng, inputs, hidden, np.float64, reset_after=reset_after)
    x, offsets = random_batch(rng, lengths, inputs)
    (y, h), backward = gru.vjp(x, offsets, np.ones(hidden))
    upstream = y.copy(), h.copy()
    y[:] = h[:] = np.nan
    sk.set_num_threads(1)
    expected = backward(*upstream)
    for threads in (2, 3, 16):
        sk.set_num_threads(threads)
        for got, again, wanted in zip(
            backward(*upstream), backward(*upstream), expected, strict=True
        ):
            assert_close(got, wanted)
            assert_same(got, again)


def test_shapes_follow_the_arguments(rng):
    gru, x = random_gru(rng, 3, 5, bias=False), rng.standard_normal((4, 6, 3))
    ragged = gru.vjp(x.reshape(24, 3), range(0, 25, 6)).backward(grad_h=np.ones((4, 5)))
    dense = gru.vjp(x).backward(grad_h=np.ones((4, 5)))
    assert_same(dense.x, ragged.x.reshape(x.shape))
    assert dense.h0 is dense.bias_ih is dense.bias_hh is None
    assert_close(gru.vjp(x[2]).backward(grad_h=np.ones(5)).x, dense.x[2])
    assert not gru.vjp(x).backward().weight_hh.any()
    with pytest.raises(ValueError, match=r"grad_y must have shape \(4, 6, 5\)"):
        gru.vjp(x).backward(np.ones((24, 5)))


def test_an_empty_sequence_passes_its_gradient_on(rng):
    grad_h = rng.standard_normal((3, 2)).astype(np.float32)
    grads = random_gru(rng, 1, 2).vjp([[1]], [0, 0, 1, 1], np.ones((3, 2))).backward(None, grad_h)
    assert_same(grads.h0[::2], grad_h[::2])


def test_nan_stays_in_its_sequence(rng):
    x, offsets = random_batch(rng, [4] * 90, 3)
    x[5] = np.nan
    (y, _), backward = random_gru(rng, 3, 5).vjp(x, offsets, np.zeros((90, 5)))
    grads = backward(np.ones_like(y))
    assert np.flatnonzero(np.isnan(grads.x).any(axis=1)).tolist() == [4, 5, 6, 7]
    assert np.flatnonzero(np.isnan(grads.h0).any(axis=1)).tolist() == [1]


def test_long_sums_stay_accurate():
    # Adding two million equal terms one by one in float32 would be off by percents.
    gru, x = sk.GRU(*np.zeros((2, 3, 1), np.float32), np.zeros(3)), np.ones((2_000_000, 1, 1))
    grads = gru.vjp(x).backward(x * 0.2)
    np.testing.assert_allclose([grads.bias_ih[2], grads.weight_ih[2, 0]], 200_000, rtol=3e-4)


def test_five_numbers_are_saved_per_unit_and_row(rng):
    stack, x = random_stack(rng, ["both", "both"], 3, 20), np.zeros((5000, 3), np.float32)
    tracemalloc.start()
    backward = stack.vjp(x).backward
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 1.01 * 4 * 5000 * 5 * 20 * 4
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
