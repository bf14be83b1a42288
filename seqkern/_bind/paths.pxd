cimport cython
from numpy cimport ndarray

from seqkern._engine.trees.tree cimport Paths


@cython.final
cdef class PathLists:
    cdef Paths paths
    cdef ndarray offsets, nodes  # what `paths` points into; each has more after its own numbers
    cdef Py_ssize_t entries  # the (node, bit) pairs of all the paths
    cdef Py_ssize_t least_rows  # the fewest rows that a weight may have
    cdef bint from_tree
    cdef readonly Py_ssize_t width

    cdef ndarray bits(self)
    cdef tuple unique_nodes(self)
    cdef tuple compacted(self)
    cdef int check_rows(self, Py_ssize_t rows, str name) except -1


cdef PathLists new_paths(ndarray offsets, Py_ssize_t samples, Py_ssize_t width)
cdef PathLists read_class_paths(nodes, bits)
