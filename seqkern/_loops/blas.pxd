from seqkern._simd.table cimport Strided


cdef void add_product(
    Py_ssize_t itemsize, Py_ssize_t rows, Py_ssize_t depth, Py_ssize_t columns,
    const char* left, Py_ssize_t left_stride, Py_ssize_t left_step, const char* right,
    Py_ssize_t right_stride, char* out, Py_ssize_t out_stride,
) noexcept nogil

cdef void add_product_by_row(
    Py_ssize_t itemsize, Py_ssize_t rows, Py_ssize_t depth, Py_ssize_t columns,
    const char* left, Py_ssize_t left_stride, Strided right, char* out, Py_ssize_t out_stride,
) noexcept nogil

cdef double dot(Py_ssize_t itemsize, Py_ssize_t count, const char* a, const char* b) noexcept nogil
