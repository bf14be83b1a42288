from libc.stdint cimport int64_t, uint8_t, uint32_t

from seqkern._base.status cimport Status
from seqkern._engine.ragged.indices cimport Indices
from seqkern._simd.tree_table cimport Split

cdef enum:
    HOP_LEVELS = 6  # as many as fit half a cache line

# The first steps from a vertex towards the root. Those past the root are zeros.
cdef struct Hop:
    uint32_t nodes[HOP_LEVELS]
    uint8_t bits[8]

# A full binary tree. A vertex is an inner node's number, or ~label for a leaf.
cdef struct Tree:
    Py_ssize_t classes
    Py_ssize_t depth
    int64_t root
    # These three are NULL for the balanced tree, which is a heap and needs no tables.
    const int64_t* children  # at 2 * node + bit
    const Hop* hops  # at classes + vertex
    const uint32_t* depths  # at classes + vertex

# Each sample's path, end to end: sample i has the entries [offsets[i], offsets[i + 1]).
cdef struct Paths:
    Py_ssize_t samples
    const int64_t* offsets
    const int64_t* nodes  # followed by NODES_AHEAD readable zeros
    const uint8_t* bits

cdef enum:
    # How many entries ahead of a walk its weight rows are prefetched: about one path.
    NODES_AHEAD = 16


cdef inline Tree heap_tree(Py_ssize_t classes) noexcept nogil:
    """Describe the balanced tree of that many classes."""
    cdef Py_ssize_t depth = 0
    while (classes - 1) >> depth:
        depth += 1
    return Tree(classes=classes, depth=depth, root=0 if classes > 1 else ~0, children=NULL,
                hops=NULL, depths=NULL)


cdef inline int64_t child_of(const Tree* tree, int64_t node, int bit) noexcept nogil:
    if tree.children:
        return tree.children[2 * node + bit]
    cdef int64_t place = 2 * (node + 1) + bit
    return place - 1 if place < tree.classes else ~(place - tree.classes)


cdef bint is_heap(const int64_t* children, Py_ssize_t classes) noexcept nogil
cdef void build_huffman(
    const double* counts, const int64_t* labels, Py_ssize_t classes, double* sums, int64_t* children
) noexcept nogil
cdef Py_ssize_t link_upwards(
    const Tree* tree, Hop* hops, uint32_t* depths, int64_t* queue
) noexcept nogil
cdef Status plan_splits(const Tree* tree, Split* splits, uint32_t* class_slots) noexcept nogil
cdef Py_ssize_t measure_paths(
    const Tree* tree, Indices labels, Py_ssize_t count, int64_t* copy, int64_t* offsets
) noexcept nogil
cdef void trace_paths(const Tree* tree, const int64_t* labels, const Paths* paths) noexcept nogil
