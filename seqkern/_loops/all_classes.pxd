from seqkern._loops.bitcode cimport Classifier
from seqkern._loops.memory cimport Status
from seqkern._simd.table cimport Split


cdef double nanoseconds_per_class(const Classifier* classifier, Py_ssize_t samples) noexcept nogil
cdef Status find_log_probs(
    const Classifier* classifier, Py_ssize_t samples, const Split* splits, Py_ssize_t classes,
    char* out,
) noexcept nogil
