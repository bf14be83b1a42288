from seqkern._base.status cimport Status
from seqkern._engine.trees.bitcode cimport Classifier
from seqkern._simd.tree_table cimport Split

cdef double nanoseconds_per_class(const Classifier* classifier, Py_ssize_t samples) noexcept nogil
cdef Status find_log_probs(
    const Classifier* classifier, Py_ssize_t samples, const Split* splits, Py_ssize_t classes,
    char* out,
) noexcept nogil
