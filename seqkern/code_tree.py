"""Binary trees over classes, and the paths from classes to the root."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from seqkern import _core
from seqkern._types import Int64Array


class Paths:
    """One path of (node, bit) pairs per sample. It is immutable.

    `CodeTree.paths` makes these from labels. The constructor takes Paddle's custom code, whose
    paths need not come from a tree.

    Parameters
    ----------
    path_table : (N, width) array_like of int
        Each sample's nodes. A path ends before its first negative node.
    path_code : (N, width) array_like of int or bool
        The bit at each node: 1 for any value but zero.

    Examples
    --------
    >>> paths = sk.Paths([[4, 0], [1, -1]], [[1, 0], [1, -1]])
    >>> len(paths), paths.lengths, paths.nodes
    (2, array([2, 1]), array([0, 1, 4]))
    """

    __slots__ = ("_lists",)

    def __init__(self, path_table: ArrayLike, path_code: ArrayLike) -> None:
        self._lists = _core.custom_paths(path_table, path_code)

    @property
    def width(self) -> int:
        """The tree's depth, or the width of the table."""
        return self._lists.width

    @property
    def lengths(self) -> Int64Array:
        """(N,): the length of each sample's path."""
        return self._lists.lengths()

    @property
    def path_table(self) -> Int64Array:
        """(N, width): the nodes, padded with -1."""
        return self._padded(self._lists.flat()[0])

    @property
    def path_code(self) -> Int64Array:
        """(N, width): the bits, padded with -1."""
        return self._padded(self._lists.flat()[1])

    @property
    def nodes(self) -> Int64Array:
        """The sorted, unique nodes on the paths."""
        return self._lists.touched()

    def _padded(self, entries: Int64Array) -> Int64Array:
        table = np.full((len(self), self.width), -1, np.int64)
        table[np.arange(self.width) < self.lengths[:, None]] = entries
        return table

    def __len__(self) -> int:
        return len(self._lists)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path_table, self.path_code)

    def __repr__(self) -> str:
        return f"Paths(samples={len(self)}, width={self.width})"


class CodeTree:
    """A full binary tree whose leaves are classes. It is immutable.

    Its inner nodes are numbered from 0, and ``sigmoid(weight[node] @ x + bias[node])`` is the
    probability of bit 1 at a node. Build one with `balanced`, `huffman`, `cluster`, `from_links`
    or `from_paths`. Two trees are equal if they have the same `links`.

    Examples
    --------
    >>> sk.CodeTree.balanced(6)
    CodeTree(num_classes=6, depth=3)
    """

    __slots__ = ("_tables",)
    _tables: _core.TreeTables

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("build a CodeTree with one of its class methods, such as CodeTree.balanced")

    @classmethod
    def _wrap(cls, tables: _core.TreeTables) -> Self:
        tree = cls.__new__(cls)
        tree._tables = tables
        return tree

    @classmethod
    def balanced(cls, num_classes: int) -> Self:
        """Make Paddle's default tree, a heap with node 0 at the root. No path is stored.

        Parameters
        ----------
        num_classes : int
            From 1 to ``2**62``.

        Examples
        --------
        >>> sk.CodeTree.balanced(3).paths([0, 1, 2]).path_table
        array([[ 0, -1],
               [ 1,  0],
               [ 1,  0]])
        """
        return cls._wrap(_core.balanced_tree(num_classes))

    @classmethod
    def huffman(cls, counts: ArrayLike) -> Self:
        """Make a tree with the shortest mean path for the given class frequencies.

        It knows nothing of which classes are alike, so a tree from `cluster` predicts better. For
        descending counts, the node numbers and bits are fastText's.

        Parameters
        ----------
        counts : (classes,) array_like
            Finite and not negative, in any order. At most 64 may be zero, since those classes hang
            in one chain. If you have more, add 1 to every count.

        Examples
        --------
        >>> sk.CodeTree.huffman([1, 10, 2, 5]).paths([0, 1, 2, 3]).lengths
        array([3, 1, 3, 2])
        """
        return cls._wrap(_core.huffman_tree(counts))

    @classmethod
    def cluster(cls, vectors: ArrayLike, counts: ArrayLike | None = None) -> Self:
        """Make a tree that keeps like classes together, and frequent ones near the root.

        Each node splits its classes by two-means, weighted by their counts. No path is longer than
        ``11 + 2.41 * log2(classes)``. The same input gives the same tree at any thread count, but
        another CPU may round differently: store the tree with its weights, and do not rebuild it.

        Parameters
        ----------
        vectors : (classes, D) array_like
            Finite, and compared by Euclidean distance. They may be equal.
            `seqkern.hsoftmax.class_vectors` makes good ones from a trained model.
        counts : (classes,) array_like, optional
            Finite and not negative; any number may be zero. By default all are equal.

        Examples
        --------
        >>> tree = sk.CodeTree.cluster([[0.0], [9.0], [0.1], [9.1]])
        >>> sorted(sorted(pair) for pair in (~tree.links[1:]).tolist())  # the siblings
        [[0, 2], [1, 3]]
        """
        return cls._wrap(_core.clustered_tree(vectors, counts))

    @classmethod
    def from_links(cls, links: ArrayLike) -> Self:
        """Make the tree that has the given children at each node.

        Parameters
        ----------
        links : (classes - 1, 2) array_like of int
            As in `links`. They must form one tree, whose root may be any node.

        Examples
        --------
        >>> sk.CodeTree.from_links([[~1, ~2], [~0, 0]]).paths([0, 1, 2]).lengths
        array([1, 2, 2])
        """
        return cls._wrap(_core.tree_from_links(links))

    @classmethod
    def from_paths(
        cls, nodes: ArrayLike | Sequence[ArrayLike], bits: ArrayLike | Sequence[ArrayLike]
    ) -> Self:
        """Make the tree that has the given path for each class.

        Parameters
        ----------
        nodes, bits : list of lists, or (classes, width) array_like padded with -1
            All root first or all leaf first. They must form one full binary tree, with the nodes
            0 to ``classes - 2``.

        Examples
        --------
        >>> sk.CodeTree.from_paths([[1], [1, 0], [1, 0]], [[0], [1, 0], [1, 1]])
        CodeTree(num_classes=3, depth=2)
        """
        return cls._wrap(_core.tree_from_paths(nodes, bits))

    @property
    def num_classes(self) -> int:
        """The number of leaves."""
        return self._tables.classes

    @property
    def num_nodes(self) -> int:
        """The number of inner nodes, which is the fewest rows that a weight may have."""
        return self._tables.classes - 1

    @property
    def links(self) -> Int64Array:
        """(num_nodes, 2), read-only: the child at each bit, a node's number or ``~label``."""
        return self._tables.links()

    @property
    def is_balanced(self) -> bool:
        """Whether this tree equals ``CodeTree.balanced(num_classes)``."""
        return self._tables.is_balanced

    def paths(self, labels: ArrayLike) -> Paths:
        """Find each label's path, leaf first.

        Parameters
        ----------
        labels : (N,) or (N, 1) array_like of int

        Returns
        -------
        Paths

        Examples
        --------
        >>> sk.CodeTree.balanced(4).paths([1]).path_code
        array([[1, 0]])
        """
        paths = object.__new__(Paths)
        paths._lists = self._tables.paths(labels)
        return paths

    def __eq__(self, other: object) -> bool:
        return self._tables == other._tables if isinstance(other, CodeTree) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._tables)

    # The state holds no NumPy object, so torch.load(weights_only=True) needs only this class
    # registered: add_safe_globals([seqkern.CodeTree]).
    def __getstate__(self) -> dict[str, Any]:
        if self.is_balanced:
            return {"num_classes": self.num_classes}
        return {"links": self.links.astype("<i8", copy=False).tobytes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "links" in state:
            links = np.frombuffer(state["links"], "<i8").reshape(-1, 2)
            self._tables = _core.tree_from_links(links)
        else:
            self._tables = _core.balanced_tree(state["num_classes"])

    def __repr__(self) -> str:
        return f"CodeTree(num_classes={self.num_classes}, depth={self._tables.depth})"


def _lists_of(paths: Paths) -> _core.PathLists:
    if not isinstance(paths, Paths):
        raise TypeError(
            f"paths must be a Paths, such as tree.paths(labels), not {type(paths).__name__}"
        )
    return paths._lists


def _tables_of(tree: CodeTree) -> _core.TreeTables:
    if not isinstance(tree, CodeTree):
        raise TypeError(f"tree must be a CodeTree, not {type(tree).__name__}")
    return tree._tables
