from libc.stdint cimport int64_t

from seqkern._base.status cimport Status
from seqkern._engine.trees.bitcode cimport Classifier
from seqkern._engine.trees.tree cimport Tree
from seqkern._simd.tree_table cimport Plan

# Sample i may not get the classes labels[offsets[i]:offsets[i + 1]].
cdef struct Exclusions:
    const int64_t* labels
    const int64_t* offsets  # NULL if there are none
    Py_ssize_t longest

# A search for each sample's k likeliest classes.
cdef struct Search:
    Tree tree
    Classifier classifier
    Py_ssize_t samples
    Py_ssize_t k
    Exclusions exclusions
    int64_t* labels  # out, (samples, k)
    char* log_probs  # out, (samples, k)

cdef double search_nanoseconds(const Search* search) noexcept nogil
# The search may give up on some samples. Only settling those needs the tree's plan, which takes
# longer to make than most searches do.
cdef Status search_best(const Search* search, Py_ssize_t* unsettled) noexcept nogil
cdef Status settle(const Search* search, Py_ssize_t unsettled, const Plan* plan) noexcept nogil
