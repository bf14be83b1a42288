import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import seqkern as sk
from reference.trees import as_pairs
from seqkern import bitcode
from support import assert_close, assert_same, floats, golden, golden_paths, seeds, widths


@golden("hsigmoid")
def test_paddles_loss_can_be_rebuilt(case):
    x, weight, paths = case["x"], case["w"], golden_paths(case)
    logits = np.zeros((len(x), paths.width), x.dtype)
    if "bias" in case:
        bitcode.add(logits, paths, case["bias"])
    bitcode.mul(logits, paths, weight, x)
    logits = logits.clip(-40, 40)
    softplus = np.logaddexp(0, logits)
    assert_close(softplus, case["pre_out"])
    assert_close(softplus.sum(axis=1) + bitcode.sum(logits, paths, -1), case["out"][:, 0])

    slopes = expit(logits)
    bitcode.sub(slopes, paths)
    slopes *= case["grad_out"]
    grads = {name: np.zeros_like(case[name]) for name in ("x", "w", "bias") if name in case}
    bitcode.mul_grad_error(grads["x"], paths, slopes, weight)
    bitcode.mul_grad_weight(grads["w"], paths, slopes, x)
    if "bias" in case:
        bitcode.add_grad(grads["bias"], paths, slopes)
    for name, grad in grads.items():
        assert_close(grad, case[f"grad_{name}"])


@given(seeds, st.integers(0, 9), st.sampled_from([0, 1, 5, 150]), widths | st.just(2100), floats)
def test_kernels_match_their_formulas(rng, samples, steps, width, dtype):
    table = rng.integers(0, 12, (samples, steps))
    table[np.arange(steps) >= rng.integers(0, steps + 1, (samples, 1))] = -1
    paths = sk.Paths(table, rng.integers(0, 2, table.shape))
    shapes = (samples, steps + 2), (14,), (14, width), (samples, width)
    tmat, vec, weight, x = (rng.standard_normal(shape).astype(dtype) for shape in shapes)
    # Entries off the paths must be neither read nor written.
    tmat[np.arange(steps + 2) >= paths.lengths[:, None]] = np.nan
    calls = {
        "add": (tmat, vec),
        "add_grad": (vec, tmat),
        "sub": (tmat,),
        "mul": (tmat, weight, x),
        "mul_grad_weight": (weight, tmat, x),
        "mul_grad_error": (x, tmat, weight),
    }
    expected = {name: arguments[0].astype(np.float64) for name, arguments in calls.items()}
    sums = np.zeros(samples)
    for i, path in enumerate(as_pairs(paths)):
        for j, (node, bit) in enumerate(path):
            expected["add"][i, j] += vec[node]
            expected["add_grad"][node] += tmat[i, j]
            expected["sub"][i, j] -= bit
            expected["mul"][i, j] += weight[node].astype(np.float64) @ x[i]
            expected["mul_grad_weight"][node] += tmat[i, j] * x[i]
            expected["mul_grad_error"][i] += tmat[i, j] * weight[node]
            sums[i] += 3 * bit * tmat[i, j]
    assert_close(bitcode.sum(tmat, paths, 3), sums)
    for name, (first, *rest) in calls.items():
        target = first.copy()
        getattr(bitcode, name)(target, paths, *rest)
        assert_close(target, expected[name])

    rows = np.union1d(paths.nodes, [13])
    sparse = sk.SparseRows(rows, weight[rows])
    bitcode.mul_grad_weight(sparse, paths, tmat, x)
    bitcode.mul_grad_weight(weight, paths, tmat, x)
    assert_same(sparse.values, weight[rows])


def test_a_zero_factor_keeps_nan():
    paths, nans = sk.Paths([[0]], [[0]]), np.full((1, 5000), np.nan)
    for call in (bitcode.mul_grad_weight, bitcode.mul_grad_error):
        target = np.zeros_like(nans)
        call(target, paths, [[0]], nans)
        assert np.isnan(target).all()


def test_bad_arguments_write_nothing():
    paths, tree_paths = sk.Paths([[0, 2]], [[0, 1]]), sk.CodeTree.balanced(4).paths([0])
    tmat, weight, x = np.ones((1, 2)), np.ones((3, 2)), np.ones((1, 2))

    def sparse(*rows):
        return lambda: bitcode.mul_grad_weight(sk.SparseRows(rows, weight[:2]), paths, tmat, x)

    for call, error, message in [
        (lambda: bitcode.add(tmat, paths, [1, 1]), IndexError, r"path_table\[0, 1\] = 2 .* of vec"),
        (lambda: bitcode.mul(tmat, tree_paths, weight[:2], x), ValueError, "the tree has 3 nodes"),
        (
            lambda: bitcode.mul_grad_weight(weight[:2], paths, tmat, x),
            IndexError,
            "2 rows of weight",
        ),
        (
            lambda: bitcode.mul_grad_error(x, paths, tmat, weight[:2]),
            IndexError,
            "2 rows of weight",
        ),
        (lambda: bitcode.sub(tmat[:, :1], paths), ValueError, r"\(1, at least 2\)"),
        (lambda: bitcode.sub(weight, paths), ValueError, r"\(1, at least 2\)"),
        (
            lambda: bitcode.mul(tmat, paths, weight, weight),
            ValueError,
            r"x must have shape \(1, 2\)",
        ),
        (lambda: bitcode.mul(tmat, paths, weight, tmat), ValueError, "tmat overlaps x"),
        (lambda: bitcode.sub(tmat, [0]), TypeError, "paths must be a Paths"),
        (sparse(0, 1), IndexError, "does not list node 2"),
        (sparse(2, 0), ValueError, "sorted and unique"),
        (sparse(0, 1, 2), ValueError, "to match"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert all((array == 1).all() for array in (tmat, weight, x))
