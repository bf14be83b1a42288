"""A tree as its links: equality, and pickles. Version 0.1.0 wrote the files that are read here."""

import copy
import io
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from reference.trees import all_pairs, fasttext_paths, grow_tree, links_of, paths_from_links
from support import TESTS, disguises, optional, seeds

CUSTOM_LINKS = [[~1, ~2], [~0, 0]]
TREES = {
    "balanced_tree": sk.CodeTree.balanced(5),
    "huffman_tree": sk.CodeTree.huffman([3, 9, 1, 3]),
    "custom_tree": sk.CodeTree.from_links(CUSTOM_LINKS),
    "one_class_tree": sk.CodeTree.from_links([]),
}
reads_numpy_2 = pytest.mark.skipif(
    np.__version__.startswith("1."), reason="NumPy 1 cannot open NumPy 2's pickles"
)


def stored(name):
    return pickle.loads((TESTS / "pickles" / f"{name}.pickle").read_bytes())


@given(seeds, st.integers(1, 60))
def test_links_rebuild_any_tree(rng, classes):
    paths = [path[::-1] for path in grow_tree(rng, classes)]
    links = links_of(paths)
    for given_links in (links.tolist(), links.astype(np.int8), *disguises(links).values()):
        tree = sk.CodeTree.from_links(given_links)
        assert all_pairs(tree) == paths
        np.testing.assert_array_equal(tree.links, links, strict=True)


@given(seeds, st.integers(2, 6), st.integers(1, 2))
def test_edited_links_are_taken_only_if_they_form_a_tree(rng, classes, edits):
    links = links_of([path[::-1] for path in grow_tree(rng, classes)])
    for _ in range(edits):
        places = rng.integers(links.size, size=2)
        if rng.integers(3):
            links.flat[places] = links.flat[places[::-1]]
        else:
            links.flat[places[0]] = rng.integers(-classes - 1, classes)
    if paths := paths_from_links(links):
        assert all_pairs(sk.CodeTree.from_links(links)) == paths
    else:
        with pytest.raises((ValueError, IndexError), match="links"):
            sk.CodeTree.from_links(links)


@pytest.mark.parametrize(
    ("links", "error", "message"),
    [
        ([~0, ~1], ValueError, r"must have shape \(classes - 1, 2\)"),
        ([[-1.0, -2.0]], TypeError, "links must hold integers"),
        ([[~0, ~2]], IndexError, r"links\[0, 1\] = -3 is out of range"),
        ([[~0, 2**70]], IndexError, "too large"),
        ([[~1, ~1]], ValueError, "class 1 is linked 2 times"),
        ([[~0, 0]], ValueError, "nothing links to class 1"),
        ([[~0, ~1], [~2, 2], [~3, 1]], ValueError, "cycle"),
    ],
)
def test_bad_links(links, error, message):
    with pytest.raises(error, match=message):
        sk.CodeTree.from_links(links)


def test_nothing_changes_a_tree():
    links = np.array(CUSTOM_LINKS)
    tree = sk.CodeTree.from_links(links)
    links[:] = 99
    with pytest.raises(ValueError, match="WRITEABLE"):
        tree.links.flags.writeable = True
    assert tree.links.tolist() == CUSTOM_LINKS


@given(st.integers(1, 70))
def test_a_tree_is_balanced_however_it_was_built(classes):
    tree = sk.CodeTree.balanced(classes)
    np.testing.assert_array_equal(tree.links, links_of(all_pairs(tree)), strict=True)
    twin, mirrored = sk.CodeTree.from_links(tree.links), sk.CodeTree.from_links(tree.links[:, ::-1])
    assert (twin, hash(twin), twin.is_balanced) == (tree, hash(tree), True)
    assert (mirrored == tree) == (tree == mirrored) == mirrored.is_balanced == (classes == 1)


def test_equality_is_by_structure():
    huffman, balanced = sk.CodeTree.huffman, sk.CodeTree.balanced
    assert len({huffman([3, 9, 1, 4]), huffman([30, 99, 10, 41]), huffman([9, 3, 1, 4])}) == 2
    assert len({balanced(2**62), balanced(2**62), balanced(2**62 - 1)}) == 2
    assert huffman([3, 9, 1]) != huffman([3, 9, 1, 4])
    assert balanced(2) != 2
    with pytest.raises(MemoryError):
        _ = balanced(2**62).links


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickles(protocol):
    for tree in (*TREES.values(), sk.CodeTree.balanced(2**62)):
        assert pickle.loads(pickle.dumps(tree, protocol)) == tree == copy.deepcopy(tree)


def test_a_pickle_grows_with_the_classes_and_not_their_depth():
    chain = np.stack([~np.arange(10_000), np.arange(1, 10_001)], axis=1)
    chain[-1, 1] = ~10_000
    assert len(pickle.dumps(sk.CodeTree.from_links(chain))) < chain.nbytes + 200


def test_pytorch_loads_a_tree_with_only_its_class_registered():
    torch = optional("torch")
    file, trees = io.BytesIO(), [*TREES.values(), sk.CodeTree.balanced(2**62)]
    torch.save(trees, file)
    with torch.serialization.safe_globals([sk.CodeTree]):
        assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == trees


@reads_numpy_2
@pytest.mark.parametrize("name", TREES)
def test_old_pickles_open_as_the_same_tree(name):
    assert (type(stored(name)), stored(name)) == (sk.CodeTree, TREES[name])


@reads_numpy_2
@pytest.mark.parametrize("protocol", [2, 4])
def test_old_huffman_trees_open_with_any_number_of_zero_counts(protocol):
    counts = np.array([5, 0, 9] + [0] * 99 + [1])
    tree, order = stored(f"huffman_zeros_protocol{protocol}"), np.argsort(-counts, kind="stable")
    assert type(tree) is sk.CodeTree
    assert [all_pairs(tree)[label] for label in order] == fasttext_paths(counts[order].tolist())
    assert pickle.loads(pickle.dumps(tree)) == tree


def test_huffman_refuses_a_long_chain_of_zero_counts():
    assert sk.CodeTree.huffman([1] + [0] * 64).paths([0]).width == 64
    with pytest.raises(ValueError, match=r"65 zeros.*add 1"):
        sk.CodeTree.huffman([1] + [0] * 65)
