from seqkern._base.status cimport Status
from seqkern._engine.linear.matrix cimport Matrix
from seqkern._simd.cell_table cimport Activation

# out = activation(bias + x @ matrix). Strides count bytes.
cdef struct DenseProduct:
    const Matrix* matrix
    const char* bias  # padded like the matrix
    Activation activation
    const char* x
    Py_ssize_t x_stride
    Py_ssize_t rows
    char* out
    Py_ssize_t out_stride
    Py_ssize_t out_width  # the matrix's width, or with its padding
    bint interruptible

cdef double dense_nanoseconds(const Matrix* matrix, Py_ssize_t rows) noexcept nogil
cdef Status run_dense(const DenseProduct* dense) noexcept nogil
