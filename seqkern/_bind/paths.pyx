"""Holds the paths of a batch through a code tree, and checks those that users give."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memset
from numpy cimport NPY_INT64

from seqkern._bind.concat import concat

from seqkern._bind.arguments cimport (
    as_array,
    as_integers,
    as_type,
    find_outside,
    int64_data,
    is_blank,
    read_integers,
    shape_of,
)
from seqkern._bind.indexing cimport select_rows, unique_rows
from seqkern._bind.results cimport INT64, new_vector
from seqkern._engine.ragged.batch cimport Batch, first_row, ragged_batch, uniform_batch
from seqkern._engine.ragged.indices cimport Selection
from seqkern._engine.trees.tree cimport NODES_AHEAD

cnp.import_array()

cdef cnp.dtype UINT8 = np.dtype(np.uint8)


@cython.final
cdef class PathLists:
    """Every sample's nodes and bits, end to end. Nothing outside can write to them."""

    def __len__(self):
        return self.paths.samples

    cdef ndarray bits(self):
        return self.nodes[self.entries + NODES_AHEAD:].view(UINT8)[:self.entries]

    def flat(self):
        """Return copies of the nodes and the bits."""
        return self.nodes[:self.entries].copy(), self.bits().astype(INT64)

    def lengths(self):
        return np.diff(self.offsets[:self.paths.samples + 1])

    cdef tuple unique_nodes(self):
        """Return the sorted nodes on the paths, and each entry's place among them."""
        cdef Selection selection = select_rows(self.nodes, self.entries, self.least_rows)
        return unique_rows(&selection)

    def touched(self):
        return self.unique_nodes()[0]

    cdef tuple compacted(self):
        """Return the sorted nodes on the paths, and a copy of the paths that indexes those."""
        cdef PathLists result = new_paths(self.offsets, self.paths.samples, self.width)
        rows, result.nodes[:self.entries] = self.unique_nodes()
        result.bits()[:] = self.bits()
        return rows, result

    cdef int check_rows(self, Py_ssize_t rows, str name) except -1:
        """Raise unless a table with that many rows has one for every node."""
        if rows >= self.least_rows:
            return 0
        if self.from_tree:
            raise ValueError(f"{name} has {rows} rows, but the tree has {self.least_rows} nodes")
        place = find_outside(self.nodes[:self.entries], 0, rows)
        sample = np.searchsorted(self.offsets[:self.paths.samples], place, side="right") - 1
        raise IndexError(f"path_table[{sample}, {place - self.offsets[sample]}] = "
                         f"{self.nodes[place]} is out of range for the {rows} rows of {name}")


cdef PathLists new_paths(ndarray offsets, Py_ssize_t samples, Py_ssize_t width):
    """Allocate paths of the lengths in `offsets`, for the caller to fill.

    The bits follow the nodes in one array, since allocating is most of a small call.
    """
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
    """Copy each sample's path from `table` and `code`, up to its first negative node.

    With `only_bits`, the code must be 0 or 1 on the path. Otherwise any value but 0 is a 1.
    """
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


cdef PathLists read_class_paths(nodes, bits):
    """Read the arguments of CodeTree.from_paths: lists of lists, or padded tables."""
    if not (isinstance(nodes, (list, tuple)) and isinstance(bits, (list, tuple))):
        return read_path_tables(nodes, "nodes", bits, "bits", True)
    flat_nodes, offsets = concat(nodes, "nodes")
    flat_bits, bit_offsets = concat(bits, "bits")
    if not np.array_equal(offsets, bit_offsets) or flat_nodes.ndim + flat_bits.ndim != 2:
        raise ValueError("nodes and bits must have the same length for every class")
    cdef Batch rows = ragged_batch(int64_data(offsets), len(offsets) - 1, 0)
    return read_paths(as_integers(flat_nodes, "nodes", IndexError), as_bits(flat_bits, "bits"),
                      rows, True)
