from libc.stdint cimport int64_t

from seqkern._base.status cimport Status
from seqkern._simd.table cimport Kernels
from seqkern._simd.tree_table cimport Table

# The classes to build a tree from. A class's mass is its part of the total frequency.
cdef struct Clustering:
    const Kernels* kernels  # for float32
    Py_ssize_t classes  # from 2 to 2^31
    Table vectors  # a row per class, with entries of at most about 1
    double* masses  # positive, and adding up to about 1; they are left in another order
    int64_t* children  # out: the links of a tree whose root is node 0

cdef Status cluster_classes(const Clustering* clustering) noexcept nogil
