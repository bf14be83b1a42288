import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from seqkern.hsoftmax import class_vectors
from support import assert_close, disguises, seeds, widths

VECTORS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "equal": lambda rng, shape: np.full(shape, 0.3),
    "few kinds": lambda rng, shape: rng.integers(0, 2, (shape[0], 1)) * np.ones(shape),
    "ever farther": lambda rng, shape: 1.2 ** rng.permutation(shape[0])[:, None] * np.ones(shape),
    "any size": lambda rng, shape: rng.normal(size=shape) * 10.0 ** rng.integers(-320, 307, shape),
}
COUNTS = {
    "equal": lambda rng, classes: np.ones(classes),
    "zero": lambda rng, classes: np.zeros(classes),
    "zipf": lambda rng, classes: rng.zipf(1.3, classes) - 1.0,
    "any size": lambda rng, classes: 2.0 ** rng.integers(-1070, 1024, classes),
}


def classes_below(tree):
    """The set of classes under each vertex."""
    table, below = tree.paths(range(tree.num_classes)).path_table, {}
    for label, path in enumerate(table.tolist()):
        below[~label] = {label}
        for node in path[: path.index(-1) if -1 in path else None]:
            below.setdefault(node, set()).add(label)
    return below


@given(
    seeds,
    st.integers(1, 40) | st.just(2500),
    widths | st.just(0),
    st.sampled_from(list(VECTORS)),
    st.sampled_from(list(COUNTS)),
)
def test_any_input_gives_a_tree_of_bounded_depth(rng, classes, width, vectors, counts):
    counts = COUNTS[counts](rng, classes)
    tree = sk.CodeTree.cluster(VECTORS[vectors](rng, (classes, width)), counts)
    assert sk.CodeTree.from_links(tree.links) == tree
    depths = tree.paths(range(classes)).lengths
    assert depths.max() <= 11 + 2.41 * np.log2(classes)
    if counts.any():
        shares = counts / counts.max() / (counts / counts.max()).sum()
        assert (shares <= 17 / 16 * 0.75 ** (depths - 1)).all()


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-200, 0), (1e200, 0), (1, 1e12)])
@pytest.mark.parametrize("classes", [80, 6000])
def test_a_planted_hierarchy_is_found(rng, classes, scale, offset):
    groups = rng.permutation(classes) % 8
    corners = (groups[:, None] >> np.arange(3) & 1) * [100, 30, 10]
    turn = np.linalg.qr(rng.normal(size=(20, 3)))[0].T
    vectors = (corners @ turn + rng.normal(size=(classes, 20)) / 2) * scale + offset
    found = classes_below(sk.CodeTree.cluster(vectors, rng.uniform(1, 2, classes))).values()
    for kinds in (2, 4, 8):
        assert all(set(np.flatnonzero(groups % kinds == i)) in found for i in range(kinds))


def test_an_outlier_does_not_blur_the_others(rng):
    vectors = np.float32(np.arange(64)[:, None] % 2 + rng.normal(size=(64, 4)) / 100)
    vectors[0] = 1e9
    tree = sk.CodeTree.cluster(vectors, [1000] + [1] * 63)
    assert set(range(1, 64, 2)) in classes_below(tree).values()


def test_equal_vectors_give_a_level_tree():
    assert set(sk.CodeTree.cluster(np.ones((1024, 3))).paths(range(1024)).lengths) == {10}


def test_the_tree_depends_only_on_the_values(rng):
    vectors, counts = rng.normal(size=(5000, 9)).astype(np.float32), rng.zipf(1.5, 5000)
    before, trees = (vectors.copy(), counts.copy()), set()
    for threads in (1, 2, 5):
        sk.set_num_threads(threads)
        trees.add(sk.CodeTree.cluster(vectors, counts))
    trees |= {sk.CodeTree.cluster(held, counts.tolist()) for held in disguises(vectors).values()}
    assert len(trees) == 1
    np.testing.assert_equal((vectors, counts), before)


@pytest.mark.parametrize(
    ("vectors", "counts", "error", "message"),
    [
        ([1.0, 2.0], None, ValueError, r"vectors must have shape \(classes, D\)"),
        (np.ones((0, 3)), None, ValueError, "with 1 to"),
        ([[1], [np.nan]], None, ValueError, r"vectors\[1, 0\] = nan is not finite"),
        ([[-np.inf], [1]], None, ValueError, r"vectors\[0, 0\] = -inf is not finite"),
        ([["a"], ["b"]], None, TypeError, "vectors must hold real numbers"),
        ([[1], [2]], [1], ValueError, "counts has 1 entries, but vectors has 2 rows"),
        ([[1], [2]], [1, -1], ValueError, r"counts\[1\] = -1 is negative"),
    ],
)
def test_bad_input_to_cluster(vectors, counts, error, message):
    with pytest.raises(error, match=message):
        sk.CodeTree.cluster(vectors, counts)


@given(seeds, st.integers(1, 12), st.sampled_from([0, 1e6]))
def test_class_vectors_match_reference_in_any_batches(rng, width, offset):
    x, labels = rng.normal(size=(90, width)) @ rng.normal(size=(width, width)), np.arange(90) % 7
    covariance = np.atleast_2d(np.cov(x.T, bias=True))
    covariance += 1e-3 * np.trace(covariance) / width * np.eye(width)
    means = np.array([x[labels == label].mean(0) - x.mean(0) for label in range(7)])
    expected = means @ scipy.linalg.fractional_matrix_power(covariance, -0.25)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    cuts = np.sort(rng.integers(0, 91, 3))
    batches = zip(np.split(x + offset, cuts), np.split(labels, cuts), strict=True)
    vectors, counts = class_vectors(batches, 8)
    assert_close(vectors, np.vstack([expected, np.zeros(width)]))
    assert counts.tolist() == [13] * 6 + [12, 0]


def test_class_vectors_of_equal_inputs_are_zero():
    assert not class_vectors([(np.full((4, 3), 0.1), [0, 1, 1, 0])], 2).vectors.any()


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ([([], [])], ValueError, "no samples"),
        ((np.ones((2, 2)), [0, 1]), TypeError, r"pass \[\(x, labels\)\]"),
        ([([[1.0]], [-1])], IndexError, r"labels\[0\] = -1 is out of range"),
        ([([[1.0]], [0, 1])], ValueError, r"x must have shape \(2, D\)"),
        ([(1.0, [0])], ValueError, r"x must have shape \(1, D\)"),
        ([([[np.nan]], [0])], ValueError, r"x\[0, 0\] = nan is not finite"),
        ([([[1.0]], [0]), ([[1.0, 2.0]], [0])], ValueError, "an earlier batch had 1"),
    ],
)
def test_bad_input_to_class_vectors(batches, error, message):
    with pytest.raises(error, match=message):
        class_vectors(batches, 3)
