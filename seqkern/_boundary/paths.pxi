# The paths of a batch through a tree.

from libc.stdint cimport uint8_t
from libc.string cimport memset

from seqkern._loops.trees cimport NODES_AHEAD, Paths

# The heap positions of the balanced tree, up to twice this, must fit 64 bits.
MOST_CLASSES = 2 ** 62
cdef cnp.dtype UINT8 = np.dtype(np.uint8)


@cython.final
cdef class PathLists:
    """Every sample's nodes and bits, end to end. Nothing outside can write to them."""

    cdef Paths paths
    cdef ndarray offsets, nodes, bits
    cdef Py_ssize_t entries
    cdef Py_ssize_t least_rows  # that a weight needs
    cdef bint from_tree
    cdef readonly Py_ssize_t width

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
    result.paths = Paths(samples, int64_data(offsets), int64_data(result.nodes),
                         <const uint8_t*>PyArray_BYTES(result.bits))
    return result


cdef tuple read_path_tables(nodes, str nodes_name, bits, str bits_name):
    """Flat nodes, flat bits, offsets and the width. A negative node ends a path."""
    cdef ndarray table = read_integers(nodes, nodes_name, IndexError)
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
