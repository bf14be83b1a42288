cimport cython
from numpy cimport ndarray

from seqkern._engine.trees.tree cimport Tree
from seqkern._simd.tree_table cimport Plan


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
