"""Code trees, and the paths of a batch through them."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX, int64_t, uint8_t, uint32_t
from libc.string cimport memset
from numpy cimport NPY_FLOAT64, NPY_INT64, PyArray_BYTES

from seqkern._bind.ragged import concat, offsets_from_lengths
from seqkern._path_links import link_paths

from seqkern._base.status cimport Status
from seqkern._bind.arguments cimport (
    as_array,
    as_column,
    as_integers,
    as_type,
    checked_copy,
    entry,
    find_outside,
    frozen_copy,
    indices_of,
    int64_data,
    is_blank,
    read_integer,
    read_integers,
    release_gil_for,
    shape_of,
    take_gil,
)
from seqkern._bind.indexing cimport select_rows, unique_rows
from seqkern._bind.results cimport FLOAT64, INT64, new_matrix, new_vector, raise_for
from seqkern._engine.ragged.indices cimport Indices, Selection
from seqkern._engine.trees.tree cimport (
    NODES_AHEAD,
    build_huffman,
    child_of,
    heap_tree,
    is_heap,
    link_upwards,
    measure_paths,
    plan_splits,
    trace_paths,
)
from seqkern._simd.tree_table cimport Split

cnp.import_array()

# The heap positions of the balanced tree, up to twice this, must fit 64 bits.
MOST_CLASSES = 2 ** 62
# Huffman's rule hangs the classes of count zero in one chain, so each adds a level to the tree.
cdef Py_ssize_t MOST_ZERO_COUNTS = 64
cdef cnp.dtype UINT8 = np.dtype(np.uint8)


@cython.final
cdef class PathLists:
    """Every sample's nodes and bits, end to end. Nothing outside can write to them."""

    def __len__(self):
        return self.paths.samples

    def flat(self):
        """Copies of the nodes, the bits and their offsets."""
        return self.nodes[:self.entries].copy(), self.bits.astype(INT64), self.offsets.copy()

    def lengths(self):
        return np.diff(self.offsets)

    cdef tuple unique_nodes(self):
        """The touched nodes, and each entry's place among them."""
        cdef Selection selection = select_rows(self.nodes, self.entries, self.least_rows)
        return unique_rows(&selection)

    def touched(self):
        return self.unique_nodes()[0]

    cdef tuple compacted(self):
        """The touched nodes, and these paths with each node's place among them."""
        cdef PathLists result = new_paths(self.offsets, self.width)
        rows, result.nodes[:self.entries] = self.unique_nodes()
        result.bits[:] = self.bits
        return rows, result

    cdef int check_rows(self, Py_ssize_t rows, str name) except -1:
        if rows >= self.least_rows:
            return 0
        if self.from_tree:
            raise ValueError(f"{name} has {rows} rows, but the tree has {self.least_rows} nodes")
        place = find_outside(self.nodes[:self.entries], 0, rows)
        sample = np.searchsorted(self.offsets, place, side="right") - 1
        raise IndexError(f"path_table[{sample}, {place - self.offsets[sample]}] = "
                         f"{self.nodes[place]} is out of range for the {rows} rows of {name}")


cdef PathLists new_paths(ndarray offsets, Py_ssize_t width):
    cdef PathLists result = PathLists.__new__(PathLists)
    cdef Py_ssize_t samples = offsets.shape[0] - 1
    result.offsets, result.width, result.entries = offsets, width, int64_data(offsets)[samples]
    result.nodes = new_vector(result.entries + NODES_AHEAD, INT64)
    result.bits = new_vector(result.entries, UINT8)
    memset(int64_data(result.nodes) + result.entries, 0, NODES_AHEAD * sizeof(int64_t))
    result.paths = Paths(samples=samples, offsets=int64_data(offsets),
                         nodes=int64_data(result.nodes),
                         bits=<const uint8_t*>PyArray_BYTES(result.bits))
    return result


cdef tuple read_path_tables(nodes, str nodes_name, bits, str bits_name):
    """Flat nodes, flat bits, offsets and the width. A negative node ends a path."""
    # A copy, so that the nodes which are kept are the ones found not to be negative.
    cdef ndarray table = read_integers(nodes, nodes_name, IndexError).copy()
    cdef ndarray code = as_array(bits, bits_name)
    if is_blank(table) and is_blank(code):
        table = code = table.reshape(0, 0)
    if table.ndim != 2 or shape_of(code) != shape_of(table):
        raise ValueError(f"{nodes_name} and {bits_name} must have one shape (N, width), "
                         f"not {shape_of(table)} and {shape_of(code)}")
    if not (cnp.PyArray_ISBOOL(code) or cnp.PyArray_ISINTEGER(code)):
        code = as_integers(code, bits_name, ValueError)
    used = np.logical_and.accumulate(table >= 0, axis=1)
    return table[used], code[used], offsets_from_lengths(used.sum(axis=1)), table.shape[1]


def custom_paths(path_table, path_code):
    nodes, bits, offsets, width = read_path_tables(path_table, "path_table", path_code, "path_code")
    if len(nodes) and int(nodes.max()) >= MOST_CLASSES:
        raise IndexError(f"path_table holds the node {nodes.max()}, which is too large")
    cdef PathLists result = new_paths(offsets, width)
    result.nodes[:result.entries], result.bits[:] = nodes, bits != 0
    result.least_rows = int(nodes.max(initial=-1)) + 1
    return result


@cython.final
cdef class TreeTables:
    """Built only by the functions below, which see that it is one full binary tree."""

    @property
    def depth(self):
        return self.tree.depth

    @property
    def is_balanced(self):
        return self.children is None

    cdef bytes link_bytes(self):
        """The links that users see are a copy, since PyTorch writes even to a read-only array."""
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
        """Made on first use, since only a pass over all classes needs it."""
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
        cdef ndarray given = as_column(read_integers(labels, "labels", IndexError), "labels", "N")
        given = checked_copy(given, "labels", self.classes, "classes")
        cdef Indices indices = indices_of(given)
        cdef ndarray offsets = new_vector(given.shape[0] + 1, INT64)
        measure_paths(&self.tree, indices, given.shape[0], int64_data(offsets))
        cdef PathLists result = new_paths(offsets, self.tree.depth)
        result.least_rows, result.from_tree = self.classes - 1, True
        cdef void* python = release_gil_for(2.0 * result.entries)
        trace_paths(&self.tree, indices, &result.paths)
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
    cdef Tree heap = heap_tree(classes)
    cdef ndarray children = new_matrix(classes - 1, 2, INT64)
    cdef int64_t* data = int64_data(children)
    cdef Py_ssize_t place
    for place in range(2 * classes - 2):
        data[place] = child_of(&heap, place >> 1, place & 1)
    return children


cdef TreeTables linked_tree(ndarray children, int64_t root):
    """Keeps `children`, which must hold every vertex but the root once."""
    cdef Py_ssize_t classes = children.shape[0] // 2 + 1
    if is_heap(int64_data(children), classes):  # equal trees have one form, and compare quickly
        return balanced_tree(classes)
    cdef TreeTables result = TreeTables.__new__(TreeTables)
    result.classes, result.children = classes, children
    result.above = new_vector(2 * classes - 1, INT64)
    result.depths = new_vector(2 * classes - 1, INT64)
    cdef ndarray queue = new_vector(classes, INT64)
    cdef int64_t* queue_data = int64_data(queue)
    result.tree = Tree(classes=classes, depth=0, root=root, children=int64_data(children),
                       above=int64_data(result.above), depths=int64_data(result.depths))
    cdef void* python = release_gil_for(10.0 * classes)
    result.tree.depth = link_upwards(
        &result.tree, <int64_t*>result.tree.above, <int64_t*>result.tree.depths, queue_data
    )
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
    children = table.ravel()
    parents = np.bincount(children + classes, minlength=2 * classes - 1)
    if parents.max() > 1:
        vertex = parents.argmax() - classes
        name = f"node {vertex}" if vertex >= 0 else f"class {~vertex}"
        raise ValueError(f"links form no tree: {name} is linked {parents.max()} times")
    root = parents.argmin() - classes
    if root < 0 and classes > 1:
        raise ValueError(f"links form no tree: nothing links to class {~root}")
    return linked_tree(children, root)


def huffman_tree(counts, bint any_zeros=False):
    cdef ndarray given = as_array(counts, "counts")
    cdef ndarray weights = frozen_copy(given, "counts", NPY_FLOAT64)
    if weights.ndim != 1 or weights.shape[0] == 0:
        raise ValueError(f"counts must have shape (classes,), not {shape_of(weights)}")
    cdef Py_ssize_t classes = weights.shape[0], label
    cdef const double* data = <const double*>PyArray_BYTES(weights)
    for label in range(classes):
        if not 0 <= data[label] < INFINITY:
            raise ValueError(f"{entry(given, 'counts', label)} is negative or not finite")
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
    """Equal counts keep their order."""
    cdef const double* data = <const double*>PyArray_BYTES(counts)
    cdef Py_ssize_t classes = counts.shape[0], i
    cdef ndarray order = new_vector(classes, INT64)
    cdef int64_t* keys = int64_data(order)
    cdef int64_t place = 1 << len(counts).bit_length()
    cdef bint packed = True
    # NumPy sorts plain integers several times faster than it finds a stable order. So whole counts
    # are packed with their labels: minus the count in the high bits, and the label in the low.
    for i in range(classes):
        packed = packed and data[i] * place < 2.0 ** 62 and data[i] == <int64_t>data[i]
        keys[i] = i - <int64_t>data[i] * place if packed else 0
    if not packed:
        return as_type(np.argsort(-counts, kind="stable"), NPY_INT64)
    order.sort()
    for i in range(classes):
        keys[i] &= place - 1
    return order


def tree_from_paths(nodes, bits):
    if isinstance(nodes, (list, tuple)) and isinstance(bits, (list, tuple)):
        flat_nodes, offsets = concat(nodes, "nodes")
        flat_bits, bit_offsets = concat(bits, "bits")
        if not np.array_equal(offsets, bit_offsets) or flat_nodes.ndim + flat_bits.ndim != 2:
            raise ValueError("nodes and bits must have the same length for every class")
        flat_nodes = as_integers(flat_nodes, "nodes", IndexError)
        # Lists may be padded too.
        ended = np.cumsum(np.concatenate([[0], flat_nodes < 0]))
        used = ended[1:] == np.repeat(ended[offsets[:len(offsets) - 1]], np.diff(offsets))
        offsets = np.cumsum(np.concatenate([[0], used]))[offsets]
        flat_nodes, flat_bits = flat_nodes[used], flat_bits[used]
    else:
        flat_nodes, flat_bits, offsets, _ = read_path_tables(nodes, "nodes", bits, "bits")
    children, root = link_paths(flat_nodes, flat_bits, offsets)
    return linked_tree(as_type(children, NPY_INT64), root)
