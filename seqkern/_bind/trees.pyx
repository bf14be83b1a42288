"""Holds the tables of code trees, and checks each builder's arguments.

A *vertex* is a node's number, or ~label for a class.
"""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX, int64_t, uint32_t, uint8_t
from numpy cimport NPY_FLOAT64, NPY_INT64, PyArray_BYTES

from seqkern._base.status cimport Status
from seqkern._bind.arguments cimport (
    arithmetic_type,
    as_array,
    as_column,
    as_integers,
    as_real,
    as_type,
    callers_array,
    entry,
    find_outside,
    indices_of,
    int64_data,
    is_blank,
    kernels_for,
    own_copy,
    read_integer,
    read_integers,
    release_gil_for,
    shape_of,
    take_gil,
)
from seqkern._bind.paths cimport PathLists, new_paths, read_class_paths
from seqkern._bind.results cimport FLOAT64, INT64, new_matrix, new_vector, raise_for
from seqkern._engine.trees.cluster cimport Clustering, cluster_classes
from seqkern._engine.trees.linking cimport (
    find_empty_path,
    find_missing_link,
    link_paths,
    mark_linked,
    pack_sort_keys,
    share_an_end,
)
from seqkern._engine.trees.tree cimport (
    Hop,
    build_huffman,
    child_of,
    heap_tree,
    is_heap,
    link_upwards,
    measure_paths,
    plan_splits,
    trace_paths,
)
from seqkern._simd.tree_table cimport Split, Table

cnp.import_array()

# The heap positions of the balanced tree, up to twice this, must fit 64 bits.
MOST_CLASSES = 2 ** 62
# Huffman's rule hangs the classes of count zero in one chain, so each adds a level to the tree.
cdef Py_ssize_t MOST_ZERO_COUNTS = 64
# Clustering adds this share of the mean count to every class, which bounds the depth of the rarest.
cdef double LEAST_MASS = 1 / 16.0
cdef cnp.dtype UINT8 = np.dtype(np.uint8)


@cython.final
cdef class TreeTables:
    """A tree's tables. Only the functions below make one, and check that it is a full binary tree.
    """

    @property
    def depth(self):
        return self.tree.depth

    @property
    def is_balanced(self):
        return self.children is None

    cdef bytes link_bytes(self):
        """Return a cached copy of the links for users to see.

        It is a copy since PyTorch writes even to a read-only array.
        """
        if self.shown_links is None:
            children = heap_children(self.classes) if self.children is None else self.children
            self.shown_links = children.tobytes()
        return self.shown_links

    def links(self):
        return np.frombuffer(self.link_bytes(), INT64).reshape(-1, 2)

    def __eq__(self, TreeTables other not None):
        if self.children is None or other.children is None:
            return self.children is other.children and self.classes == other.classes
        return self is other or np.array_equal(self.children, other.children)

    def __hash__(self):
        return hash(self.classes if self.children is None else self.link_bytes())

    cdef const Plan* plan(self) except NULL:
        """Return the plan of a pass over all classes. Few calls need it, so the first makes it."""
        if self.splits is not None:
            return &self.whole_pass
        if self.classes > INT32_MAX:  # BLAS takes the stride of the results as a C int
            raise ValueError(f"cannot list {self.classes} classes; the limit is {INT32_MAX}")
        cdef ndarray splits = new_matrix(self.classes, sizeof(Split), UINT8)
        cdef ndarray class_slots = new_matrix(self.classes, sizeof(uint32_t), UINT8)
        cdef Split* split_data = <Split*>PyArray_BYTES(splits)
        cdef uint32_t* slot_data = <uint32_t*>PyArray_BYTES(class_slots)
        cdef void* python = release_gil_for(5.0 * self.classes)
        cdef Status status = plan_splits(&self.tree, split_data, slot_data)
        take_gil(python)
        raise_for(status)
        if self.splits is None:  # another thread may be using its own by now
            self.splits, self.class_slots = splits, class_slots
            self.whole_pass = Plan(classes=self.classes, splits=split_data, class_slots=slot_data)
        return &self.whole_pass

    def paths(self, labels):
        cdef ndarray given = as_integers(callers_array(labels, "labels", IndexError), "labels",
                                         IndexError)
        given = as_column(given, "labels", "N")
        cdef Py_ssize_t samples = given.shape[0]
        cdef ndarray offsets = new_vector(2 * samples + 1, INT64)
        cdef int64_t* checked = int64_data(offsets) + samples + 1
        cdef Py_ssize_t bad = measure_paths(&self.tree, indices_of(given), samples, checked,
                                            int64_data(offsets))
        if bad >= 0:
            raise IndexError(
                f"labels[{bad}] = {checked[bad]} is out of range for {self.classes} classes"
            )
        cdef PathLists result = new_paths(offsets, samples, self.tree.depth)
        result.least_rows, result.from_tree = self.classes - 1, True
        cdef void* python = release_gil_for(result.entries)
        trace_paths(&self.tree, checked, &result.paths)
        take_gil(python)
        return result


def balanced_tree(num_classes):
    classes = read_integer(num_classes, "num_classes")
    if not 1 <= classes <= MOST_CLASSES:
        raise ValueError(f"num_classes must be from 1 to 2**62, not {classes}")
    cdef TreeTables result = TreeTables.__new__(TreeTables)
    result.classes, result.tree = classes, heap_tree(classes)
    return result


cdef ndarray heap_children(Py_ssize_t classes):
    """Write out the links of a balanced tree, which stores none."""
    cdef Tree heap = heap_tree(classes)
    cdef ndarray children = new_matrix(classes - 1, 2, INT64)
    cdef int64_t* data = int64_data(children)
    cdef Py_ssize_t place
    for place in range(2 * classes - 2):
        data[place] = child_of(&heap, place >> 1, place & 1)
    return children


cdef TreeTables linked_tree(ndarray children, int64_t root):
    """Make a tree that keeps `children`, which must hold every vertex but the root once."""
    cdef Py_ssize_t classes = children.shape[0] // 2 + 1
    if is_heap(int64_data(children), classes):  # equal trees have one form, and compare quickly
        return balanced_tree(classes)
    if classes > INT32_MAX:
        raise ValueError(f"only a balanced tree can have {classes} classes; the limit is 2**31 - 1")
    cdef TreeTables result = TreeTables.__new__(TreeTables)
    result.classes, result.children = classes, children
    result.hops = new_matrix(2 * classes - 1, sizeof(Hop), UINT8)
    result.depths = new_matrix(2 * classes - 1, sizeof(uint32_t), UINT8)
    cdef Hop* hops = <Hop*>PyArray_BYTES(result.hops)
    cdef uint32_t* depths = <uint32_t*>PyArray_BYTES(result.depths)
    cdef ndarray queue = new_vector(classes, INT64)
    cdef int64_t* queue_data = int64_data(queue)
    result.tree = Tree(classes=classes, depth=0, root=root, children=int64_data(children),
                       hops=hops, depths=depths)
    cdef void* python = release_gil_for(10.0 * classes)
    result.tree.depth = link_upwards(&result.tree, hops, depths, queue_data)
    take_gil(python)
    if result.tree.depth < 0:
        raise ValueError("links form no tree: some nodes form a cycle, apart from the root")
    return result


def tree_from_links(links):
    cdef ndarray table = read_integers(links, "links", IndexError).astype(INT64)  # a private copy
    if not is_blank(table) and (table.ndim != 2 or table.shape[1] != 2):
        raise ValueError(f"links must have shape (classes - 1, 2), not {shape_of(table)}")
    cdef Py_ssize_t classes = table.shape[0] + 1
    cdef Py_ssize_t place = find_outside(table, -classes, classes - 1)
    if place >= 0:
        raise IndexError(f"{entry(table, 'links', place)} is out of range: the nodes are 0 to "
                         f"{classes - 2}, and the classes ~0 to ~{classes - 1}")
    cdef bytearray linked = bytearray(2 * classes - 1)  # by classes + vertex
    cdef uint8_t* marks = linked
    place = mark_linked(int64_data(table), 2 * classes - 2, -classes, marks + classes)
    if place >= 0:
        vertex = table.flat[place]
        name = f"node {vertex}" if vertex >= 0 else f"class {~vertex}"
        times = np.count_nonzero(table == vertex)
        raise ValueError(f"links form no tree: {name} is linked {times} times")
    root = linked.index(False) - classes
    if root < 0 and classes > 1:
        raise ValueError(f"links form no tree: nothing links to class {~root}")
    return linked_tree(table.ravel(), root)


cdef ndarray read_counts(counts):
    """Check that counts are finite and not negative, and return a private float64 copy."""
    cdef ndarray given = as_array(counts, "counts")
    cdef ndarray copy = own_copy(as_real(given, "counts", NPY_FLOAT64), given)
    if copy.ndim != 1 or copy.shape[0] == 0:
        raise ValueError(f"counts must have shape (classes,), not {shape_of(copy)}")
    cdef const double* data = <const double*>PyArray_BYTES(copy)
    cdef Py_ssize_t label
    for label in range(copy.shape[0]):
        if not 0 <= data[label] < INFINITY:
            raise ValueError(f"{entry(given, 'counts', label)} is negative or not finite")
    return copy


def huffman_tree(counts, bint any_zeros=False):
    """Build a Huffman tree. `any_zeros` lifts the limit on zero counts, for old pickles."""
    cdef ndarray weights = read_counts(counts)
    cdef Py_ssize_t classes = weights.shape[0]
    zeros = classes - np.count_nonzero(weights)
    if zeros > MOST_ZERO_COUNTS and not any_zeros:
        raise ValueError(f"counts has {zeros} zeros, but at most {MOST_ZERO_COUNTS} are allowed, "
                         "since those classes would hang in one chain; add 1 to every count")
    cdef ndarray labels = descending_order(weights), ordered = weights.take(labels)
    cdef ndarray sums = new_vector(classes, FLOAT64), children = new_vector(2 * classes - 2, INT64)
    cdef const double* ordered_data = <const double*>PyArray_BYTES(ordered)
    cdef const int64_t* label_data = int64_data(labels)
    cdef double* sum_data = <double*>PyArray_BYTES(sums)
    cdef int64_t* child_data = int64_data(children)
    cdef void* python = release_gil_for(10.0 * classes)
    build_huffman(ordered_data, label_data, classes, sum_data, child_data)
    take_gil(python)
    return linked_tree(children, classes - 2)


cdef ndarray descending_order(ndarray counts):
    """Give the labels by falling count. NumPy sorts packed keys far faster than it sorts stably."""
    cdef ndarray keys = new_vector(len(counts), INT64)
    cdef int64_t unit = 1 << len(counts).bit_length()
    if not pack_sort_keys(<double*>PyArray_BYTES(counts), len(counts), unit, int64_data(keys)):
        return as_type(np.argsort(-counts, kind="stable"), NPY_INT64)
    keys.sort()
    return np.bitwise_and(keys, unit - 1, keys)


cdef ndarray read_vectors(vectors):
    """Return a private float32 copy, scaled and centred so that float32 keeps their differences."""
    cdef ndarray given = as_array(vectors, "vectors")
    if given.ndim != 2 or not 1 <= given.shape[0] <= INT32_MAX:
        raise ValueError("vectors must have shape (classes, D), with 1 to 2**31 - 1 classes, "
                         f"not {shape_of(given)}")
    cdef ndarray table = own_copy(as_type(given, arithmetic_type(given, "vectors")), given)
    extent = np.maximum(table.max(initial=0), -table.min(initial=0))
    if not extent < INFINITY:
        raise ValueError(f"{entry(table, 'vectors', np.isfinite(table).argmin())} is not finite")
    with np.errstate(under="ignore"):
        table /= extent or 1
        # Centre on the median of up to a thousand rows, which an outlier cannot move.
        sampled = np.sort(table[::1 + len(table) // 1000], axis=0)
        table -= sampled[len(sampled) // 2]
        return as_type(table, cnp.NPY_FLOAT32)


def clustered_tree(vectors, counts):
    cdef ndarray table = read_vectors(vectors)
    cdef Py_ssize_t classes = table.shape[0]
    cdef ndarray masses = np.ones(classes) if counts is None else read_counts(counts)
    if masses.shape[0] != classes:
        raise ValueError(f"counts has {masses.shape[0]} entries, but vectors has {classes} rows")
    if classes == 1:
        return balanced_tree(1)
    with np.errstate(under="ignore"):
        masses /= masses.max() or 1  # so that their sum cannot overflow
        masses = masses / (masses.sum() or 1) + LEAST_MASS / classes
    masses /= masses.sum()
    cdef ndarray children = new_vector(2 * classes - 2, INT64)
    cdef Clustering job = Clustering(
        kernels=kernels_for(cnp.NPY_FLOAT32), classes=classes,
        vectors=Table(data=PyArray_BYTES(table), width=table.shape[1]),
        masses=<double*>PyArray_BYTES(masses), children=int64_data(children),
    )
    cdef void* python = release_gil_for(1000.0 * classes)
    cdef Status status = cluster_classes(&job)
    take_gil(python)
    raise_for(status)
    return linked_tree(children, 0)


cdef ndarray links_of(PathLists given, bint root_first, int64_t root):
    """Give the links of the one full tree that has these paths, or say why there is none."""
    cdef ndarray children = new_vector(2 * given.least_rows, INT64)
    cdef int64_t* links = int64_data(children)
    cdef Py_ssize_t place = link_paths(&given.paths, root_first, links, len(children))
    if place >= 0:
        label = np.searchsorted(given.offsets[:given.paths.samples], place, side="right") - 1
        raise ValueError(
            f"the paths form no tree: bit {given.paths.bits[place]} of node {given.nodes[place]} "
            f"leads to one vertex for class {label} and to another elsewhere"
        )
    place = find_missing_link(links, len(children))
    if place >= 0:
        raise ValueError(
            f"the tree is not full: no path takes bit {place & 1} of node {place >> 1}"
        )
    cdef bytearray reached = bytearray(given.least_rows)
    reached[root] = True
    place = mark_linked(links, len(children), 0, reached)
    if place >= 0:
        raise ValueError(f"the paths form no tree: node {links[place]} is reached twice")
    return children


def tree_from_paths(nodes, bits):
    cdef PathLists given = read_class_paths(nodes, bits)
    cdef Py_ssize_t classes = given.paths.samples
    if classes == 0:
        raise ValueError("nodes has no paths; a tree needs at least one class")
    if classes == 1 and given.entries == 0:
        return balanced_tree(1)
    if (label := find_empty_path(&given.paths)) >= 0:
        raise ValueError(f"class {label} has an empty path, but is not the only class")
    cdef bint root_first = share_an_end(&given.paths, False)
    if not (root_first or share_an_end(&given.paths, True)):
        raise ValueError("the paths share no root: they must all begin, or all end, at one node")
    cdef int64_t root = given.paths.nodes[0 if root_first else given.entries - 1]
    if given.least_rows <= given.entries:  # a huge number must not ask for a huge table
        children = links_of(given, root_first, root)
        if given.least_rows == classes - 1:
            return linked_tree(children, root)
    raise IndexError(
        f"node {given.least_rows - 1} is out of range: {classes} classes have {classes - 1} nodes"
    )
