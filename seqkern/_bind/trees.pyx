"""Code trees, and the paths of a batch through them."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX, INT64_MIN, int64_t, uint8_t, uint32_t
from libc.string cimport memset
from numpy cimport NPY_FLOAT64, NPY_INT64, PyArray_BYTES

from seqkern._bind.ragged import concat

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
from seqkern._bind.indexing cimport select_rows, unique_rows
from seqkern._bind.results cimport FLOAT64, INT64, new_matrix, new_vector, raise_for
from seqkern._engine.ragged.batch cimport Batch, first_row, ragged_batch, uniform_batch
from seqkern._engine.ragged.indices cimport Selection
from seqkern._engine.trees.cluster cimport Clustering, cluster_classes
from seqkern._engine.trees.tree cimport (
    NODES_AHEAD,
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
# In a table of links under construction.
cdef int64_t UNSET = INT64_MIN
# Huffman's rule hangs the classes of count zero in one chain, so each adds a level to the tree.
cdef Py_ssize_t MOST_ZERO_COUNTS = 64
# Clustering adds this share of the mean count to every class, which bounds the depth of the rarest.
cdef double LEAST_MASS = 1 / 16.0
cdef cnp.dtype UINT8 = np.dtype(np.uint8)


@cython.final
cdef class PathLists:
    """Every sample's nodes and bits, end to end. Nothing outside can write to them."""

    def __len__(self):
        return self.paths.samples

    cdef ndarray bits(self):
        return self.nodes[self.entries + NODES_AHEAD:].view(UINT8)[:self.entries]

    def flat(self):
        """Copies of the nodes and the bits."""
        return self.nodes[:self.entries].copy(), self.bits().astype(INT64)

    def lengths(self):
        return np.diff(self.offsets[:self.paths.samples + 1])

    cdef tuple unique_nodes(self):
        """The touched nodes, and each entry's place among them."""
        cdef Selection selection = select_rows(self.nodes, self.entries, self.least_rows)
        return unique_rows(&selection)

    def touched(self):
        return self.unique_nodes()[0]

    cdef tuple compacted(self):
        """The touched nodes, and these paths with each node's place among them."""
        cdef PathLists result = new_paths(self.offsets, self.paths.samples, self.width)
        rows, result.nodes[:self.entries] = self.unique_nodes()
        result.bits()[:] = self.bits()
        return rows, result

    cdef int check_rows(self, Py_ssize_t rows, str name) except -1:
        if rows >= self.least_rows:
            return 0
        if self.from_tree:
            raise ValueError(f"{name} has {rows} rows, but the tree has {self.least_rows} nodes")
        place = find_outside(self.nodes[:self.entries], 0, rows)
        sample = np.searchsorted(self.offsets[:self.paths.samples], place, side="right") - 1
        raise IndexError(f"path_table[{sample}, {place - self.offsets[sample]}] = "
                         f"{self.nodes[place]} is out of range for the {rows} rows of {name}")


cdef PathLists new_paths(ndarray offsets, Py_ssize_t samples, Py_ssize_t width):
    """The bits follow the nodes in one array, since allocating is most of a small call."""
    cdef PathLists result = PathLists.__new__(PathLists)
    cdef Py_ssize_t entries = int64_data(offsets)[samples]
    result.offsets, result.width, result.entries = offsets, width, entries
    result.nodes = new_vector(entries + NODES_AHEAD + (entries + 7) // 8, INT64)
    cdef int64_t* nodes = int64_data(result.nodes)
    memset(nodes + entries, 0, NODES_AHEAD * sizeof(int64_t))
    result.paths = Paths(samples=samples, offsets=int64_data(offsets), nodes=nodes,
                         bits=<const uint8_t*>(nodes + entries + NODES_AHEAD))
    return result


cdef PathLists read_paths(ndarray table, ndarray code, Batch rows, bint only_bits):
    """Each row up to its first negative node. With `only_bits`, the code must be 0 or 1 there."""
    cdef ndarray given = as_type(table, NPY_INT64), given_code = as_type(code, NPY_INT64)
    cdef const int64_t* node_data = int64_data(given)
    cdef const int64_t* code_data = int64_data(given_code)
    cdef ndarray offsets = new_vector(rows.sequences + 1, INT64)
    cdef int64_t* at = int64_data(offsets)
    cdef Py_ssize_t sample, first, stop, step
    cdef int64_t node, bit, largest = -1
    at[0] = 0
    for sample in range(rows.sequences):
        first = step = first_row(&rows, sample)
        stop = first_row(&rows, sample + 1)
        while step < stop and node_data[step] >= 0:
            step += 1
        at[sample + 1] = at[sample] + step - first
    cdef PathLists result = new_paths(offsets, rows.sequences, rows.longest)
    cdef int64_t* nodes = int64_data(result.nodes)
    cdef uint8_t* bits = <uint8_t*>result.paths.bits
    for sample in range(rows.sequences):
        first = first_row(&rows, sample) - at[sample]
        for step in range(at[sample], at[sample + 1]):
            nodes[step], bit = node_data[first + step], code_data[first + step]
            node, bits[step] = nodes[step], bit != 0
            if not 0 <= node < <int64_t>1 << 62:  # negative only if another thread has written it
                raise IndexError(f"the node {node} on path {sample} is out of range")
            if only_bits and bit != bits[step]:
                raise ValueError(f"bits must be 0 or 1, but class {sample} has {bit}")
            largest = max(largest, node)
    result.least_rows = largest + 1
    return result


cdef ndarray as_bits(ndarray code, str name):
    if cnp.PyArray_ISBOOL(code) or cnp.PyArray_ISINTEGER(code):
        return code
    return as_integers(code, name, ValueError)


cdef PathLists read_path_tables(nodes, str nodes_name, bits, str bits_name, bint only_bits):
    cdef ndarray table = read_integers(nodes, nodes_name, IndexError)
    cdef ndarray code = as_array(bits, bits_name)
    if is_blank(table) and is_blank(code):
        table = code = table.reshape(0, 0)
    if table.ndim != 2 or shape_of(code) != shape_of(table):
        raise ValueError(f"{nodes_name} and {bits_name} must have one shape (N, width), "
                         f"not {shape_of(table)} and {shape_of(code)}")
    cdef Batch rows = uniform_batch(table.shape[0], table.shape[1])
    return read_paths(table, as_bits(code, bits_name), rows, only_bits)


def custom_paths(path_table, path_code):
    return read_path_tables(path_table, "path_table", path_code, "path_code", False)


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
    cdef const int64_t* vertices = int64_data(table)
    cdef bytearray linked = bytearray(2 * classes - 1)
    for place in range(2 * classes - 2):
        if linked[classes + vertices[place]]:
            vertex = vertices[place]
            name = f"node {vertex}" if vertex >= 0 else f"class {~vertex}"
            times = np.count_nonzero(table == vertex)
            raise ValueError(f"links form no tree: {name} is linked {times} times")
        linked[classes + vertices[place]] = True
    root = linked.index(False) - classes
    if root < 0 and classes > 1:
        raise ValueError(f"links form no tree: nothing links to class {~root}")
    return linked_tree(table.ravel(), root)


cdef ndarray read_counts(counts):
    """A private float64 copy."""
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


cdef ndarray read_vectors(vectors):
    """A private float32 copy, scaled and centred so that float32 keeps their differences."""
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
        # The median of about a thousand rows, which an outlier cannot move.
        spread = np.sort(table[::1 + len(table) // 1000], axis=0)
        table -= spread[len(spread) // 2]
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


cdef PathLists read_class_paths(nodes, bits):
    if not (isinstance(nodes, (list, tuple)) and isinstance(bits, (list, tuple))):
        return read_path_tables(nodes, "nodes", bits, "bits", True)
    flat_nodes, offsets = concat(nodes, "nodes")
    flat_bits, bit_offsets = concat(bits, "bits")
    if not np.array_equal(offsets, bit_offsets) or flat_nodes.ndim + flat_bits.ndim != 2:
        raise ValueError("nodes and bits must have the same length for every class")
    cdef Batch rows = ragged_batch(int64_data(offsets), len(offsets) - 1, 0)
    return read_paths(as_integers(flat_nodes, "nodes", IndexError), as_bits(flat_bits, "bits"),
                      rows, True)


cdef bint begins_at_root(Paths paths) except -1:
    """Or else every path ends there."""
    cdef const int64_t* at = paths.offsets
    cdef bint same_first = True, same_last = True
    cdef Py_ssize_t label
    for label in range(paths.samples):
        if at[label] == at[label + 1]:
            raise ValueError(f"class {label} has an empty path, but is not the only class")
        same_first &= paths.nodes[at[label]] == paths.nodes[0]
        same_last &= paths.nodes[at[label + 1] - 1] == paths.nodes[at[1] - 1]
    if not (same_first or same_last):
        raise ValueError("the paths share no root: they must all begin, or all end, at one node")
    return same_first


cdef ndarray link_paths(Paths paths, bint root_first, Py_ssize_t nodes):
    """The vertex at each 2 * node + bit."""
    cdef ndarray children = new_vector(2 * nodes, INT64)
    cdef int64_t* links = int64_data(children)
    cdef Py_ssize_t label, step, place
    cdef int64_t below
    children.fill(UNSET)
    for label in range(paths.samples):
        below = ~label
        for step in range(paths.offsets[label], paths.offsets[label + 1]):
            place = step
            if root_first:
                place = paths.offsets[label + 1] - 1 - (step - paths.offsets[label])
            if links[2 * paths.nodes[place] + paths.bits[place]] not in (UNSET, below):
                raise ValueError(
                    f"the paths form no tree: bit {paths.bits[place]} of node {paths.nodes[place]} "
                    f"leads to one vertex for class {label} and to another elsewhere"
                )
            links[2 * paths.nodes[place] + paths.bits[place]] = below
            below = paths.nodes[place]
    return children


cdef int check_full_tree(ndarray children, int64_t root) except -1:
    """Numbers that no path uses are passed over."""
    cdef const int64_t* links = int64_data(children)
    cdef bytearray reached = bytearray(children.shape[0] // 2)
    cdef Py_ssize_t place
    for place in range(children.shape[0]):
        if links[place] == UNSET and links[place ^ 1] != UNSET:
            raise ValueError(
                f"the tree is not full: no path takes bit {place & 1} of node {place >> 1}"
            )
    reached[root] = True
    for place in range(children.shape[0]):
        if links[place] >= 0:
            if reached[links[place]]:
                raise ValueError(f"the paths form no tree: node {links[place]} is reached twice")
            reached[links[place]] = True
    return 0


def tree_from_paths(nodes, bits):
    cdef PathLists given = read_class_paths(nodes, bits)
    cdef Py_ssize_t classes = given.paths.samples
    if classes == 0:
        raise ValueError("nodes has no paths; a tree needs at least one class")
    if classes == 1 and given.entries == 0:
        return balanced_tree(1)
    cdef bint root_first = begins_at_root(given.paths)
    cdef int64_t root = given.paths.nodes[0 if root_first else given.entries - 1]
    if given.least_rows <= given.entries:  # a huge number must not ask for a huge table
        children = link_paths(given.paths, root_first, given.least_rows)
        check_full_tree(children, root)
        if given.least_rows == classes - 1:
            return linked_tree(children, root)
    raise IndexError(
        f"node {given.least_rows - 1} is out of range: {classes} classes have {classes - 1} nodes"
    )
