from libc.stdint cimport int64_t

from seqkern._base.status cimport Status
from seqkern._engine.trees.bitcode cimport Classifier
from seqkern._engine.trees.tree cimport Tree

cdef struct Draws:
    Tree tree
    Classifier classifier
    Py_ssize_t samples
    const double* uniforms  # one a sample, in [0, 1)
    int64_t* labels  # out

cdef double draw_nanoseconds(const Draws* draws) noexcept nogil
cdef Status draw_labels(const Draws* draws) noexcept nogil
