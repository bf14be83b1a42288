from libc.stdint cimport int64_t

from seqkern._base.status cimport Status
from seqkern._engine.trees.bitcode cimport Classifier
from seqkern._engine.trees.tree cimport Tree

cdef enum:
    NAN_LABEL = -1
    UNSETTLED = -2  # in a sample's first label: the search gave up

cdef struct Search:
    Tree tree
    Classifier classifier
    Py_ssize_t samples
    Py_ssize_t k
    int64_t* labels  # out, (samples, k)
    char* log_probs  # out, (samples, k)

cdef Status search_best(const Search* search) noexcept nogil
cdef Status select_best(
    const Search* search, const int64_t* samples, Py_ssize_t count, const char* all_log_probs
) noexcept nogil
cdef Status draw_labels(const Search* search, const double* uniforms) noexcept nogil
