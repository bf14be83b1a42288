import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from reference.trees import as_pairs, balanced_path, fasttext_paths, huffman_cost
from support import seeds

counts = st.lists(st.integers(0, 6) | st.integers(0, 2**44), min_size=1, max_size=60)


def all_pairs(tree):
    return as_pairs(tree.paths(range(tree.num_classes)))


@given(seeds, st.integers(1, 70) | st.integers(1, 2**62))
def test_balanced_paths(rng, classes):
    tree, labels = sk.CodeTree.balanced(classes), [0, classes - 1, *rng.integers(0, classes, 9)]
    paths = tree.paths(np.array(labels)[:, None])
    assert as_pairs(paths) == [balanced_path(classes, label) for label in labels]
    assert (tree.num_nodes, paths.width) == (classes - 1, (classes - 1).bit_length())
    assert paths.nodes.tolist() == sorted(set(paths.path_table.ravel()) - {-1})


@given(counts, st.sampled_from([1, 0.125, 2.0**30]))
def test_huffman_is_optimal(counts, scale):
    paths = sk.CodeTree.huffman(np.array(counts) * scale).paths(range(len(counts)))
    assert paths.lengths @ counts == huffman_cost(counts)
    assert paths.width == paths.lengths.max()


@given(counts)
def test_huffman_numbers_descending_counts_as_fasttext_does(counts):
    counts = sorted(counts, reverse=True)
    assert all_pairs(sk.CodeTree.huffman(counts)) == fasttext_paths(counts)


@given(seeds, counts, st.booleans())
def test_from_paths_rebuilds_any_tree(rng, counts, root_first):
    numbers = rng.permutation(len(counts) - 1).tolist()
    expected = [
        [(numbers[n], b) for n, b in path] for path in all_pairs(sk.CodeTree.huffman(counts))
    ]
    ordered = [path[:: -1 if root_first else 1] for path in expected]
    lists = [[[pair[side] for pair in path] for path in ordered] for side in (0, 1)]
    tables = [sk.pad(*sk.concat(each), fill=-1) for each in lists]
    for arguments in (lists, tables, [table.tolist() for table in tables]):
        assert all_pairs(sk.CodeTree.from_paths(*arguments)) == expected


@pytest.mark.parametrize(
    ("nodes", "bits", "error", "message"),
    [
        ([], [], ValueError, "at least one class"),
        ([[0]], [[0]], ValueError, "no path takes bit 1 of node 0"),
        ([[0], []], [[0], []], ValueError, "class 1 has an empty path"),
        ([[0], [0]], [[1], [1]], ValueError, "no tree"),
        ([[0], [1]], [[0], [1]], ValueError, "share no root"),
        ([[0], [0]], [[0], [2]], ValueError, "class 1 has 2"),
        ([[0], [0]], [[0], [1, 1]], ValueError, "same length"),
        ([[0], [0, 1], [0, 1]], [[0], [0, 0], [0, 1]], ValueError, "no tree"),
        ([[0, 1], [0, 1]], [[0, 0], [1, 1]], ValueError, "node 1 is reached twice"),
        ([[0, 0]], [[0, 1]], ValueError, "node 0 is reached twice"),
        ([[10**15], [10**15]], [[0], [1]], IndexError, "out of range"),
        ([[0.0], [0.0]], [[0], [1]], TypeError, "nodes must hold integers"),
        ([[0], [0]], [[0.0], [1.0]], TypeError, "bits must hold integers"),
    ],
)
def test_from_paths_refuses_what_is_no_full_tree(nodes, bits, error, message):
    with pytest.raises(error, match=message):
        sk.CodeTree.from_paths(nodes, bits)


def test_custom_paths_end_at_the_first_negative_node():
    paths = sk.Paths([[3, 3, -1, 9], [-2, 1, 1, 1]], [[-1, 0, 1, 1], [1, 1, 1, 1]])
    assert as_pairs(paths) == [[(3, 1), (3, 0)], []]
    assert (paths.width, paths.nodes.tolist()) == (4, [3])
    paths.path_table[:] = paths.lengths[:] = paths.nodes[:] = 10**9
    assert as_pairs(paths) == [[(3, 1), (3, 0)], []]


def test_pickles():
    custom = sk.CodeTree.from_paths([[1], [1, 0], [1, 0]], [[0], [1, 0], [1, 1]])
    lone = sk.CodeTree.from_paths([[]], [[]])
    for tree in (sk.CodeTree.balanced(5), sk.CodeTree.huffman([2, 9, 1]), custom, lone):
        assert all_pairs(pickle.loads(pickle.dumps(tree))) == all_pairs(tree)
        assert as_pairs(pickle.loads(pickle.dumps(tree.paths([0])))) == all_pairs(tree)[:1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sk.CodeTree(4), TypeError, "CodeTree.balanced"),
        (lambda: sk.CodeTree.balanced(0), ValueError, "num_classes must be from 1"),
        (lambda: sk.CodeTree.balanced(4.0), TypeError, "num_classes must be an integer"),
        (lambda: sk.CodeTree.huffman([]), ValueError, "counts must have shape"),
        (lambda: sk.CodeTree.huffman([1, -1]), ValueError, r"counts\[1\] = -1 is negative"),
        (lambda: sk.CodeTree.huffman([1, np.nan]), ValueError, "not finite"),
        (
            lambda: sk.CodeTree.balanced(4).paths([0, 4]),
            IndexError,
            r"labels\[1\] = 4 .* 4 classes",
        ),
        (lambda: sk.CodeTree.balanced(4).paths([-1]), IndexError, r"labels\[0\] = -1"),
        (lambda: sk.CodeTree.balanced(4).paths([1.0]), TypeError, "labels must hold integers"),
        (lambda: sk.CodeTree.balanced(4).paths([[0, 1]]), ValueError, "labels must have shape"),
        (lambda: sk.Paths([[0, 1]], [[0]]), ValueError, "must have one shape"),
        (lambda: sk.Paths([[0]], [[0.5]]), TypeError, "path_code must hold integers"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
