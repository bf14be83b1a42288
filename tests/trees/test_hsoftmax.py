import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

import seqkern as sk
from reference import trees as reference
from seqkern import hsoftmax
from support import (
    assert_close,
    assert_same,
    disguises,
    floats,
    golden,
    golden_paths,
    seeds,
    widths,
)

TREES = {
    "balanced": lambda rng, classes: sk.CodeTree.balanced(classes),
    "huffman": lambda rng, classes: sk.CodeTree.huffman(rng.zipf(1.5, classes)),
    "chain": lambda rng, classes: sk.CodeTree.huffman(2.0 ** rng.permutation(min(classes, 300))),
}
kinds = st.sampled_from(list(TREES))
class_counts = st.integers(1, 20) | st.sampled_from([192, 193, 194, 400])


def random_model(rng, kind, classes, samples, width, dtype=np.float32, spread=2):
    tree = TREES[kind](rng, classes)
    x = rng.standard_normal((samples, width))
    weight = rng.standard_normal((tree.num_classes, width)) * spread / np.sqrt(width or 1)
    bias = rng.standard_normal(tree.num_classes) * spread / 2
    return x.astype(dtype), tree, weight.astype(dtype), bias.astype(dtype)


@golden("hsigmoid")
def test_only_paddles_quirks_differ(case):
    paths = golden_paths(case)
    loss, backward = hsoftmax.vjp(case["x"], paths, case["w"], case.get("bias"))
    logits = np.zeros((len(loss), paths.width))
    sk.bitcode.mul(logits, paths, case["w"], case["x"])
    sk.bitcode.add(logits, paths, case.get("bias", np.zeros(len(case["w"]))))
    clipped_off = np.maximum(logits * (1 - 2 * paths.path_code) - 40, 0).sum(axis=1)
    unused = (paths.width - paths.lengths) * np.log(2)
    assert_close(loss, case["out"][:, 0] - unused + clipped_off)
    for name, grad in zip(("x", "w", "bias"), backward(case["grad_out"]), strict=True):
        assert (grad is None) == (name not in case)
        if grad is not None:
            assert_close(grad, case[f"grad_{name}"])


@given(seeds, kinds, class_counts, st.integers(0, 9), widths | st.just(0), floats, st.booleans())
def test_loss_and_gradients_match_reference(rng, kind, classes, samples, width, dtype, biased):
    x, tree, weight, bias = random_model(rng, kind, classes, samples, width, dtype)
    bias = bias if biased else None
    paths, grad = tree.paths(rng.integers(0, tree.num_classes, samples)), rng.normal(size=samples)
    loss, backward = hsoftmax.vjp(x, paths, weight, bias)
    assert_same(hsoftmax.loss(x, paths, weight, bias), loss)
    dense, sparse = backward(grad), backward(grad, sparse=True)
    expected = reference.loss_and_gradients(x, paths, weight, bias, grad)
    for got, wanted in zip((loss, *dense[: 2 + biased]), expected, strict=False):
        assert_close(got, wanted)
    for full, (rows, values) in zip(dense[1 : 2 + biased], sparse[1:], strict=False):
        assert_same(rows, paths.nodes)
        assert_same(values, full[rows])
    backward().x[:] = 9
    assert_same(backward().x, backward(1).x)


def test_gradients_match_finite_differences(rng):
    x, tree, weight, bias = random_model(rng, "huffman", 9, 5, 3, np.float64)
    paths, grad = tree.paths([0, 8, 3, 3, 5]), rng.normal(size=5)
    gradients = hsoftmax.vjp(x, paths, weight, bias).backward(grad)
    for array, gradient in zip((x, weight, bias), gradients, strict=True):
        for place in np.ndindex(array.shape):
            totals = []
            for change in (1e-6, -2e-6, 1e-6):
                array[place] += change
                totals.append(hsoftmax.loss(x, paths, weight, bias) @ grad)
            assert (totals[0] - totals[1]) / 2e-6 == pytest.approx(gradient[place], abs=1e-8)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-6), (np.float64, 2e-15)])
def test_losses_keep_their_relative_accuracy(dtype, tolerance):
    # Without a fused multiply-add, float32 loses as much as rounding the logit would: 80 * 6e-8.
    logits = np.linspace(-80, 80, 20_001).astype(dtype)[:, None]
    paths, one = sk.CodeTree.balanced(2).paths([0] * len(logits)), np.ones((1, 1), dtype)
    loss, backward = hsoftmax.vjp(logits, paths, one)
    exact = logits.astype(np.float64)
    np.testing.assert_allclose(loss, np.logaddexp(0, exact[:, 0]), rtol=tolerance)
    np.testing.assert_allclose(backward().x, 1 / (1 + np.exp(-exact)), rtol=tolerance)
    extremes = [[300], [1e30], [np.inf], [-800], [-np.inf]]
    expected = np.array([300, 1e30, np.inf, 0, 0], dtype)
    assert_same(hsoftmax.loss(extremes, sk.Paths([[0]] * 5, [[0]] * 5), one), expected)


@given(
    seeds, kinds, class_counts, st.sampled_from([0, 1, 4, 5, 101]), widths, floats, st.booleans()
)
def test_log_probs_match_reference(rng, kind, classes, samples, width, dtype, biased):
    x, tree, weight, bias = random_model(rng, kind, classes, samples, width, dtype)
    model = x, tree, weight[: tree.num_nodes], bias[: tree.num_nodes, None] if biased else None
    got = hsoftmax.log_probs(*model)
    assert_close(got, reference.log_probs(*model))
    assert_close(np.exp(got).sum(axis=1), np.ones(samples))


@given(
    seeds,
    kinds,
    class_counts | st.just(6000),
    st.sampled_from([1, 9]),
    floats,
    st.sampled_from([0.01, 2, 10]),
    st.sampled_from([1, 3, 10**6]),
)
def test_topk_equals_sorting_log_probs(rng, kind, classes, samples, dtype, spread, k):
    model = random_model(rng, kind, classes, samples, 40, dtype, spread)
    k = min(k, model[1].num_classes)
    everything = hsoftmax.log_probs(*model)
    labels, log_probs = hsoftmax.topk(*model, k=k)
    assert_close(log_probs, -np.sort(-everything)[:, :k])
    assert_close(log_probs, np.take_along_axis(everything, labels, 1))
    assert all(len(set(row)) == k for row in labels)
    assert (np.diff(log_probs) <= 0).all()


@given(
    seeds,
    kinds,
    class_counts,
    st.sampled_from([0, 1, 5, 33, 101]),
    widths | st.just(0),
    floats,
    st.booleans(),
)
def test_log_probs_grad_matches_reference(rng, kind, classes, samples, width, dtype, biased):
    x, tree, weight, bias = random_model(rng, kind, classes, samples, width, dtype)
    model = x, tree, weight, bias if biased else None
    grad = rng.standard_normal((samples, tree.num_classes)).astype(dtype)
    got = hsoftmax.log_probs_grad(grad, *model)
    assert (got.bias is not None) == biased
    expected = reference.log_probs_gradients(grad, *model)
    for found, wanted in zip(got[: 2 + biased], expected, strict=False):
        assert_close(found, wanted)


@pytest.mark.parametrize(("classes", "samples"), [(50, 2100), (13_000, 20), (300_000, 7)])
def test_large_passes_agree_with_the_loss_on_any_threads(rng, classes, samples):
    model = x, tree, weight, bias = random_model(rng, "balanced", classes, samples, 5)
    labels, factors = rng.integers(0, classes, samples), rng.normal(size=samples)
    grad = np.zeros((samples, classes), np.float32)
    grad[np.arange(samples), labels] = -factors
    loss, backward = hsoftmax.vjp(x, tree.paths(labels), weight, bias)
    results = []
    for threads in (1, 3):
        sk.set_num_threads(threads)
        picked = hsoftmax.log_probs(*model)[np.arange(samples), labels]
        results.append([-picked, *hsoftmax.log_probs_grad(grad, *model)])
    for alone, shared, expected in zip(*results, (loss, *backward(factors)), strict=True):
        assert_same(shared, alone)
        assert_close(alone, expected)


def test_the_gradient_of_a_sure_class_keeps_its_relative_accuracy():
    tree, x = sk.CodeTree.balanced(2), np.float32([[60]])
    got = hsoftmax.log_probs_grad([[0, 1]], x, tree, np.ones((1, 1), np.float32)).x
    np.testing.assert_allclose(got, [[np.exp(-60)]], rtol=1e-5)


@given(
    seeds,
    kinds,
    st.integers(1, 20) | st.sampled_from([400, 20_000]),
    st.sampled_from([0, 1, 11]),
    floats,
    st.sampled_from([0.01, 4, 20]),
    st.sampled_from([1, 5, 20, 130]),
)
def test_topk_leaves_out_what_is_excluded(rng, kind, classes, samples, dtype, spread, k):
    model = random_model(rng, kind, classes, samples, 40, dtype, spread)
    everything, classes = hsoftmax.log_probs(*model), model[1].num_classes
    k, histories = min(k, classes), []
    for row in everything:
        likeliest = np.argsort(-row)[: rng.choice([0, 3, 30, classes - 1, classes])]
        histories.append(np.append(likeliest, rng.integers(0, classes, rng.choice([0, 9]))))
        row[histories[-1]] = -np.inf
    labels, log_probs = hsoftmax.topk(*model, k=k, exclude=sk.concat(histories))
    assert_close(log_probs, -np.sort(-everything)[:, :k])
    for row, history, found, scores in zip(everything, histories, labels, log_probs, strict=True):
        filled = min(k, classes - len(set(history)))
        assert len(set(found[:filled]) - set(history) - {-1}) == filled
        assert (found[filled:] == -1).all()
        assert_close(scores[:filled], row[found[:filled]])


def test_an_impossible_class_is_still_a_class():
    model = [[1.0]], sk.CodeTree.balanced(4), [[np.inf], [0], [0]]
    labels, log_probs = hsoftmax.topk(*model, k=4, exclude=([2], [0, 1]))
    assert labels.tolist() == [[3, 0, 1, -1]]
    assert_close(log_probs, [[np.log(0.5), -np.inf, -np.inf, -np.inf]])


def test_topk_sorts_more_classes_than_one_step_takes(rng):
    model = random_model(rng, "balanced", 300_000, 1, 3)
    expected = np.argsort(-hsoftmax.log_probs(*model), kind="stable")[:, :140_000]
    assert_same(hsoftmax.topk(*model, k=140_000).labels, expected)


@pytest.mark.parametrize("classes", [13, 300, 50_000])
def test_ties_go_to_the_lower_label(rng, classes):
    # Logits of 0 and +-1000 give exact ties, few enough for the search on the large tree.
    tree, weight = sk.CodeTree.huffman(rng.integers(1, 9, classes)), np.zeros((classes, 1))
    for _ in range(10):
        model = [[0]], tree, weight, rng.choice([0, 1000, -1000], classes, p=[0.3, 0.35, 0.35])
        expected = np.argsort(-hsoftmax.log_probs(*model), kind="stable")
        for k in (3, min(classes, 40)):
            assert_same(hsoftmax.topk(*model, k=k).labels, expected[:, :k])


@pytest.mark.parametrize("kind", TREES)
def test_samples_fit_the_distribution(rng, kind):
    x, *model = random_model(rng, kind, 11, 1, 4, np.float64, spread=0.7)
    many = np.repeat(x, 200_000, axis=0)
    labels = hsoftmax.sample(many, *model, rng=1)
    expected = np.exp(reference.log_probs(x, *model))[0] * len(many)
    assert chisquare(np.bincount(labels, minlength=11), expected).pvalue > 0.001
    assert_same(hsoftmax.sample(many, *model, rng=np.random.default_rng(1)), labels)


@pytest.mark.parametrize("classes", [1, 2, 30, 20_000])
def test_nan_stays_in_its_sample(rng, classes):
    x, tree, weight, bias = random_model(rng, "balanced", classes, 7, 5, spread=9)
    x[2, 4] = np.nan
    bad = np.arange(7) == 2
    labels, log_probs = hsoftmax.topk(x, tree, weight, bias, k=20 if classes == 30 else 1)
    assert ((labels == -1) == bad[:, None]).all()
    assert (np.isnan(log_probs) == bad[:, None]).all()
    assert ((hsoftmax.sample(x, tree, weight, bias) == -1) == bad).all()
    if classes > 1:
        assert (np.isnan(hsoftmax.log_probs(x, tree, weight, bias)) == bad[:, None]).all()
        assert (np.isnan(hsoftmax.loss(x, tree.paths([0] * 7), weight, bias)) == bad).all()


@pytest.mark.parametrize("spread", [0.1, 8])
def test_threads_do_not_change_the_bits(rng, spread):
    model = x, tree, weight, bias = random_model(rng, "huffman", 3000, 2500, 70, spread=spread)
    paths, results = tree.paths(rng.integers(0, 3000, len(x))), []
    for threads in (1, 2, 5):
        sk.set_num_threads(threads)
        loss, backward = hsoftmax.vjp(x, paths, weight, bias)
        draws = hsoftmax.sample(*model, rng=0)
        sparse = backward(sparse=True).weight
        results.append([loss, *backward(), *sparse, *hsoftmax.topk(*model, k=2), draws])
        for got, expected in zip(results[-1], results[0], strict=True):
            assert_same(got, expected)
    assert_close(
        hsoftmax.log_probs(*model)[np.arange(len(x)), results[0][-3][:, 0]], results[0][-2][:, 0]
    )


def test_any_memory_layout_gives_the_same_result(rng):
    x, tree, weight, bias = random_model(rng, "huffman", 9, 6, 5)
    paths = tree.paths(range(6))
    for name in disguises(x):
        held_x, *held = (disguises(array)[name] for array in (x, weight, bias))
        assert_same(hsoftmax.loss(held_x, paths, *held), hsoftmax.loss(x, paths, weight, bias))
        assert_same(
            hsoftmax.log_probs(held_x, tree, *held), hsoftmax.log_probs(x, tree, weight, bias)
        )


@pytest.mark.parametrize(("dtype", "order"), [("f4", "C"), ("f2", "C"), ("f8", "F")])
def test_sparse_gradients_take_memory_by_the_nodes_touched(rng, dtype, order):
    classes, x = 10**8, np.ones((2, 2))
    weight, bias = np.zeros((classes, 2), dtype, order), np.zeros(classes)
    paths, logits = sk.CodeTree.balanced(classes).paths([7, 9]), np.zeros((2, 27), np.float32)
    weight[paths.nodes], bias[paths.nodes] = 0.5, np.arange(len(paths.nodes))
    tracemalloc.start()
    loss, backward = hsoftmax.vjp(x, paths, weight, bias)
    gradients = backward(sparse=True)
    sk.bitcode.mul(logits, paths, weight, x)
    sk.bitcode.add(logits, paths, bias)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_same(gradients.weight.rows, paths.nodes)
    used = paths.path_table >= 0
    assert_close(logits, (1 + bias[paths.path_table]) * used)
    assert_close(loss, (np.logaddexp(0, (1.0 - 2 * paths.path_code) * logits) * used).sum(axis=1))
    assert peak < 100_000


def test_bad_arguments():
    tree, x, weight = sk.CodeTree.balanced(4), np.ones((2, 5)), np.ones((3, 5))
    paths = tree.paths([0, 1])

    def without(exclude):
        return hsoftmax.topk(x, tree, weight, exclude=exclude)

    for call, error, message in [
        (lambda: hsoftmax.loss(x[:1], paths, weight), ValueError, r"x must have shape \(2, 5\)"),
        (lambda: hsoftmax.loss(x, paths, weight[:2]), ValueError, "the tree has 3 nodes"),
        (lambda: hsoftmax.loss(x, paths, weight, [1, 2]), ValueError, "bias has 2 rows"),
        (lambda: hsoftmax.loss(x, [0, 1], weight), TypeError, "tree.paths"),
        (lambda: hsoftmax.vjp(x, paths, weight).backward([1]), ValueError, "grad has 1 entries"),
        (lambda: hsoftmax.log_probs(x, paths, weight), TypeError, "tree must be a CodeTree"),
        (lambda: hsoftmax.log_probs(x[0], tree, weight), ValueError, r"x must have shape \(N, 5\)"),
        (lambda: hsoftmax.sample(x, tree, weight[:2]), ValueError, "the tree has 3 nodes"),
        (lambda: hsoftmax.topk(x, tree, weight, k=0), ValueError, "k must be from 1"),
        (lambda: hsoftmax.topk(x, tree, weight, k=5), ValueError, "k must be from 1"),
        (lambda: hsoftmax.topk(x, tree, weight, k=1.0), TypeError, "k must be an integer"),
        (lambda: hsoftmax.log_probs_grad(x, x, tree, weight), ValueError, r"shape \(2, 4\)"),
        (lambda: without([[0, 1], [0, 1, 2]]), TypeError, "concat"),
        (lambda: without(([4], [0, 1, 1])), IndexError, r"labels\[0\] = 4 is out of range"),
        (lambda: without(([-1], [0, 1, 1])), IndexError, "= -1 is out of range"),
        (lambda: without(([1.0], [0, 1, 1])), TypeError, "must hold integers"),
        (lambda: without(([1], [0, 1, 2])), ValueError, "offsets must end at"),
        (lambda: without(([1], [0, 1])), ValueError, "1 sequences, but x has 2 rows"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_subnormal_input_keeps_its_value():
    x, weight, tree = np.float32([[1e-38]]), np.float32([[3e38]]), sk.CodeTree.balanced(2)
    expected = -np.logaddexp(0, [[3.0, -3.0]]).astype(np.float32)
    assert_close(hsoftmax.log_probs(x, tree, weight), expected)
    assert_close(hsoftmax.loss(x, tree.paths([0]), weight), -expected[0, :1])
