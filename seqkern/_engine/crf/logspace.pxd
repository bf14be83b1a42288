from seqkern._simd.crf_table cimport Chain


cdef void sum_forward(Chain* chain, Py_ssize_t first, Py_ssize_t stop) noexcept nogil
cdef void sum_backward(Chain* chain, Py_ssize_t first, Py_ssize_t stop) noexcept nogil
