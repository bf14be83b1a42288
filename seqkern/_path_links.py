"""Checks that one path per class makes a full binary tree, and finds its links."""

import numpy as np

from seqkern._types import Array, Int64Array


def link_paths(nodes: Array, bits: Array, offsets: Int64Array) -> tuple[Int64Array, int]:
    """The vertex at each ``2 * node + bit``, and the root. A leaf's vertex is ``~label``."""
    classes, lengths = len(offsets) - 1, np.diff(offsets)
    if classes == 0:
        raise ValueError("nodes has no paths; a tree needs at least one class")
    if classes == 1 and len(nodes) == 0:
        return np.empty(0, np.int64), ~0
    if not lengths.all():
        raise ValueError(f"class {lengths.argmin()} has an empty path, but is not the only class")

    def owner(entry: np.intp) -> int:
        return int(np.searchsorted(offsets, entry, side="right")) - 1

    if bits.dtype.kind not in "biu":
        raise TypeError(f"bits must hold integers or booleans, not {bits.dtype}")
    if (bad := (bits != 0) & (bits != 1)).any():
        raise ValueError(f"bits must be 0 or 1, but class {owner(bad.argmax())} has {bits[bad][0]}")

    # Ranks, not the caller's numbers, so that a huge number cannot ask for a huge table.
    numbers, ranks = np.unique(nodes, return_inverse=True)
    firsts, lasts = offsets[:-1], offsets[1:] - 1
    if (ranks[firsts] == ranks[0]).all():
        root, below, leaves = ranks[0], np.roll(ranks, -1), lasts
    elif (ranks[lasts] == ranks[-1]).all():
        root, below, leaves = ranks[-1], np.roll(ranks, 1), firsts
    else:
        raise ValueError("the paths share no root: they must all begin, or all end, at one node")
    below[leaves] = ~np.arange(classes)

    places, unset = 2 * ranks + bits.astype(np.int64), len(numbers)
    children = np.full(2 * len(numbers), unset, np.int64)
    children[places] = below
    if (clash := children[places] != below).any():
        entry = clash.argmax()
        raise ValueError(
            f"the paths form no tree: bit {int(bits[entry])} of node {nodes[entry]} leads to one "
            f"vertex for class {owner(entry)} and to another elsewhere"
        )
    if (missing := children == unset).any():
        node, bit = divmod(missing.argmax(), 2)
        raise ValueError(f"the tree is not full: no path takes bit {bit} of node {numbers[node]}")
    parents = np.bincount(np.append(children[children >= 0], root))
    if parents.max() > 1:
        raise ValueError(
            f"the paths form no tree: node {numbers[parents.argmax()]} is reached twice"
        )
    if numbers[-1] >= classes - 1:
        raise IndexError(
            f"node {numbers[-1]} is out of range: {classes} classes have {classes - 1} nodes"
        )
    return children, int(root)
