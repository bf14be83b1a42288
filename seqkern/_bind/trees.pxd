cimport cython
from numpy cimport ndarray

from seqkern._engine.trees.tree cimport Paths, Tree
from seqkern._simd.tree_table cimport Plan


@cython.final
cdef class PathLists:
    cdef Paths paths
    cdef ndarray offsets, nodes  # what `paths` points into; each has more after its own numbers
    cdef Py_ssize_t entries
    cdef Py_ssize_t least_rows  # that a weight needs
    cdef bint from_tree
    cdef readonly Py_ssize_t width

    cdef ndarray bits(self)
    cdef tuple unique_nodes(self)
    cdef tuple compacted(self)
    cdef int check_rows(self, Py_ssize_t rows, str name) except -1


@cython.final
cdef class TreeTables:
    cdef Tree tree
    cdef ndarray children, hops, depths  # what `tree` points to; None if it is balanced
    cdef Plan whole_pass
    cdef ndarray splits, class_slots  # what `whole_pass` points to; None until it is needed
    cdef bytes shown_links
    cdef readonly Py_ssize_t classes

    cdef bytes link_bytes(self)
    cdef const Plan* plan(self) except NULL
