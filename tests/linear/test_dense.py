import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from reference.recurrent import ACTIVATIONS
from support import (
    assert_all_close,
    assert_all_same,
    assert_close,
    assert_same,
    floats,
    optional,
    same_bits,
    seeds,
    served,
    team_of,
    widths,
)

activations = st.sampled_from(list(ACTIVATIONS))
row_shapes = st.lists(st.sampled_from([0, 1, 2, 3, 7]), max_size=3) | st.just([200])
depths = widths | st.sampled_from([0, 257, 600])


def random_dense(rng, inputs, outputs, dtype=np.float32, bias=True, **options):
    weight = (rng.standard_normal((outputs, inputs)) / max(1, inputs) ** 0.5).astype(dtype)
    return sk.Dense(weight, rng.standard_normal(outputs) if bias else None, **options)


def reference(dense, x):
    weight, bias = dense.weights
    return ACTIVATIONS[dense.activation](x @ weight.T.astype(float) + (0 if bias is None else bias))


@given(seeds, row_shapes, depths, widths | st.just(800), floats, activations, st.booleans())
def test_dense_matches_numpy(rng, rows, inputs, outputs, dtype, activation, bias):
    dense = random_dense(rng, inputs, outputs, dtype, bias, activation=activation)
    x = rng.standard_normal((*rows, inputs)).astype(dtype)
    # Guards on both sides of `out` show any write past it.
    memory = np.full(np.prod(rows, dtype=int) * outputs + 2, 7, dtype)
    out = memory[1:-1].reshape(*rows, outputs)
    assert dense(x, out=out) is out
    assert memory[0] == memory[-1] == 7
    assert_close(out, reference(dense, x))
    assert_same(dense(x), out)


@given(seeds, row_shapes, depths, widths, floats, activations, st.booleans())
def test_gradients_match_pytorch(rng, rows, inputs, outputs, dtype, activation, bias):
    torch = optional("torch")
    curves = {"identity": torch.clone, "hard_sigmoid": lambda a: (0.2 * a + 0.5).clamp(0, 1)}
    dense = random_dense(rng, inputs, outputs, dtype, bias, activation=activation)
    x, grad = rng.standard_normal((*rows, inputs)), rng.standard_normal((*rows, outputs))
    given = [a.astype(dtype) for a in (x, *dense.weights) if a is not None]
    tensors = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in given]
    curve = curves.get(activation) or getattr(torch, activation)
    expected = curve(tensors[0] @ tensors[1].T + sum(tensors[2:]))
    y, backward = dense.vjp(x)
    assert_same(y, dense(x))
    wanted = torch.autograd.grad(expected, tensors, torch.tensor(grad))
    assert_all_close(backward(grad), [each.numpy() for each in wanted])
    assert (backward(grad).bias is None) == (not bias)


@same_bits
@pytest.mark.parametrize("precision", ["full", "int16", "int8"])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(9000, 130, 2), (700, 70, 250)])
def test_a_row_has_the_same_bits_in_any_batch_and_team(rng, precision, rows, inputs, outputs):
    dense = random_dense(rng, inputs, outputs, activation="tanh", precision=precision)
    x = rng.standard_normal((rows, inputs), np.float32)
    sk.set_num_threads(1)
    y = dense(x)
    assert_close(y, reference(dense, x), {"full": None, "int16": 1e-3, "int8": 0.1}[precision])
    for count in range(1, 9):
        assert_same(dense(x[-count:]), y[-count:])
    for threads in (2, 5):
        with team_of(threads):
            assert_same(dense(x), y)


@same_bits
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(9000, 33, 3), (30, 300, 500)])
def test_threads_do_not_change_the_gradients(rng, rows, inputs, outputs):
    dense = random_dense(rng, inputs, outputs, activation="relu")
    y, backward = dense.vjp(x := rng.standard_normal((rows, inputs)))
    sk.set_num_threads(1)
    expected = backward(y)
    assert_close(expected.weight, y.T.astype(float) @ x)
    for threads in (2, 5):
        with team_of(threads):
            assert_all_same(backward(y), expected)


def test_long_sums_stay_accurate():
    x = np.ones((4_000_000, 1), np.float32)
    gradients = sk.Dense(x[:1], [0]).vjp(x).backward(x / 10)
    np.testing.assert_allclose([gradients.weight[0], gradients.bias], 400_000, rtol=1e-5)


def test_gradients_that_are_summed_in_several_rounds():
    sk.set_num_threads(1)  # its one task is then long enough to stop on the way, for Ctrl-C
    x, grad = np.ones((1000, 3000)), np.arange(1000.0)[:, None] + np.zeros(191)
    gradients = sk.Dense(np.zeros((191, 3000)), np.zeros(191)).vjp(x).backward(grad)
    assert (gradients.weight == 499_500).all()
    assert (gradients.bias == 499_500).all()


def test_gradients_are_those_at_the_values_of_the_call(rng):
    dense, x = random_dense(rng, 5, 3, activation="tanh"), rng.standard_normal((4, 5), np.float32)
    y, backward = dense.vjp(x)
    expected = backward(np.ones((4, 3)))
    x[:] = y[:] = np.nan
    x.shape, y.shape, dense.weights.weight.shape = -1, -1, -1
    assert_all_same(backward(np.ones((4, 3))), expected)


@pytest.mark.parametrize("precision", ["full", "int8"])
@pytest.mark.parametrize("outputs", [1, 9, 100])
def test_what_is_not_finite_acts_as_in_numpy(rng, outputs, precision):
    dense = random_dense(rng, 70, outputs, precision=precision)
    x, weight = rng.standard_normal((72, 70)), dense.weights.weight.copy()
    x[range(70), range(70)], x[70, 3], weight[0, 60] = np.inf, np.nan, -np.inf
    for layer in (dense, dense.with_weights(weight)):
        with np.errstate(invalid="ignore"):
            assert_close(layer(x), reference(layer, x), 0.1)


def test_copies_keep_weights_and_options(rng):
    dense = random_dense(rng, 70, 100, np.float64, activation="sigmoid", precision="int16")
    x = rng.standard_normal((3, 70))
    assert dense.dtype == np.float32
    assert dense.with_precision("full").dtype == np.float64
    for twin in pickle.loads(pickle.dumps(dense)), copy.deepcopy(dense), dense.with_weights():
        assert_same(twin(x), dense(x))
    assert dense.with_weights(bias=None).weights.bias is None
    assert dense([]).shape == (0, 100)
    with pytest.raises(ValueError, match="WRITEABLE"):
        dense.weights.weight.flags.writeable = True


def test_bad_arguments(rng):
    dense, block = random_dense(rng, 2, 2), np.zeros((4, 2), np.float32)
    for call, error, message in [
        (lambda: sk.Dense(np.ones(3)), ValueError, r"weight must have shape \(out, in\)"),
        (lambda: sk.Dense(np.ones((0, 3))), ValueError, "out >= 1"),
        (lambda: sk.Dense(block, np.ones(2)), ValueError, r"bias must have shape \(4,\)"),
        (lambda: sk.Dense(block, activation="gelu"), ValueError, "activation must be one of"),
        (lambda: dense(np.ones((2, 3))), ValueError, r"x must have shape \(\.\.\., 2\)"),
        (lambda: dense(1.0), ValueError, "x must have shape"),
        (lambda: dense(block[:3], out=block[1:]), ValueError, "out overlaps x"),
        (lambda: dense.vjp(block).backward(block[0]), ValueError, r"grad must have shape \(4, 2\)"),
        (lambda: dense.vjp(block).backward(None), TypeError, "grad must be an array"),
        (lambda: dense.with_precision("int8").vjp(block), ValueError, "vjp needs precision 'full'"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not block.any()


@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_a_target_without_a_formats_instructions_takes_the_finer_one(rng, precision):
    dense = sk.Dense(rng.normal(size=(100, 100)) / 10, precision=precision)
    dense(rng.normal(size=100))
    assert dense.formats() == {"weight": {served(precision): 1}}
