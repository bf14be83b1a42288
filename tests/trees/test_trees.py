import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from reference.trees import (
    all_pairs,
    as_pairs,
    balanced_path,
    fasttext_paths,
    grow_tree,
    huffman_cost,
)
from support import disguises, seeds

counts = st.lists(st.integers(0, 6) | st.integers(0, 2**44), min_size=1, max_size=60)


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


def is_tree(paths):
    """Whether root-first paths make one full binary tree, with the nodes 0 to classes - 2."""
    nodes = []

    def is_subtree(paths):
        if not all(paths):
            return paths == [[]]
        nodes.append(node := paths[0][0][0])
        sides = [[path[1:] for path in paths if path[0] == (node, bit)] for bit in (0, 1)]
        return all(sides) and sum(map(len, sides)) == len(paths) and all(map(is_subtree, sides))

    return bool(paths) and is_subtree(paths) and sorted(nodes) == list(range(len(paths) - 1))


def forms_of(rng, paths):
    """Pairs of nodes and bits, in each form that from_paths takes."""
    lists = [[[pair[side] for pair in path] for path in paths] for side in (0, 1)]
    width = max(map(len, paths), default=0) + rng.integers(1, 3)
    # Only the first negative node ends a path, and what follows it means nothing.
    padded = [
        [[*path, -1, *rng.integers(-2, 3, width - len(path) - 1).tolist()] for path in each]
        for each in lists
    ]
    kind = rng.choice(["i1", "i2", "i4", "i8"])
    tables = [np.array(each, kind).reshape(len(paths), width) for each in padded]
    yield from (lists, padded, tables, (padded[0], tables[1]))
    yield [tuple(np.array(path, kind) for path in each) for each in lists]
    if paths:
        yield [list(disguises(table).values())[rng.integers(8)] for table in tables]
    if all(bit in (0, 1) for path in lists[1] for bit in path):
        yield [np.array(path, np.uint64) for path in lists[0]], [np.bool_(p) for p in lists[1]]
        yield tables[0], tables[1] == 1


@given(seeds, st.integers(1, 60), st.sampled_from([1, -1]))
def test_from_paths_rebuilds_any_tree(rng, classes, order):
    paths = grow_tree(rng, classes)
    for arguments in forms_of(rng, [path[::order] for path in paths]):
        assert all_pairs(sk.CodeTree.from_paths(*arguments)) == [path[::-1] for path in paths]


@given(seeds, st.integers(1, 6), st.sampled_from([1, -1]), st.integers(1, 3), st.data())
def test_from_paths_takes_edited_paths_only_if_they_form_a_tree(rng, classes, order, edits, data):
    paths = [path[::order] for path in grow_tree(rng, classes)]
    pairs = st.tuples(st.integers(0, classes), st.sampled_from([0, 1, 0, 1, 2, -1]))
    for _ in range(edits):
        edit = data.draw(st.sampled_from(["splice", "reverse", "copy", "drop", "renumber"]))
        path = paths[rng.integers(len(paths))] if paths else []
        if edit == "splice":
            place = rng.integers(len(path) + 1)
            path[place : place + rng.integers(2)] = data.draw(st.lists(pairs, max_size=1))
        elif edit == "reverse":
            path.reverse()
        elif edit == "copy":
            paths.append(list(path))
        elif edit == "drop":
            paths = [other for other in paths if other is not path]
        else:
            old, new = rng.integers(0, classes, 2).tolist()
            paths = [[(new if n == old else n, bit) for n, bit in each] for each in paths]
    trees = list(filter(is_tree, [paths, [path[::-1] for path in paths]]))
    for arguments in forms_of(rng, paths):
        if trees:
            assert all_pairs(sk.CodeTree.from_paths(*arguments)) == [p[::-1] for p in trees[0]]
        else:
            with pytest.raises((ValueError, IndexError), match=r"node|path|bits"):
                sk.CodeTree.from_paths(*arguments)


@given(st.data())
def test_from_paths_refuses_other_shapes_and_types(data):
    arguments = [[[1, -1], [1, 0], [1, 0]], [[0, -1], [1, 0], [1, 1]]]
    side, junk = data.draw(st.integers(0, 1)), [None, "1", 1.5, 1j, [[1]], [], 2**64]
    holder, place = arguments, side
    for index in data.draw(st.sampled_from([(), (1,), (2, 0)])):
        holder, place = holder[place], index
    holder[place] = data.draw(st.sampled_from(junk))
    if data.draw(st.booleans()):
        arguments[1 - side] = np.array(arguments[1 - side])
    with pytest.raises((TypeError, ValueError, IndexError), match=r"node|bits"):
        sk.CodeTree.from_paths(*arguments)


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
