from seqkern._base.arena cimport Arena
from seqkern._base.status cimport Status
from seqkern._engine.linear.matrix cimport Matrix
from seqkern._simd.cell_table cimport Activation
from seqkern._simd.table cimport Kernels, Panels, Precision, Strided

# out = activation(bias + x @ matrix). Strides count bytes.
cdef struct DenseProduct:
    const Matrix* matrix
    const Panels* dots  # the matrix again, if it has so few columns that dot products are quicker
    const char* bias  # padded like the matrix
    Activation activation
    const char* x
    Py_ssize_t x_stride
    Py_ssize_t rows
    char* out
    Py_ssize_t out_stride
    Py_ssize_t out_width  # the matrix's width, or with its padding
    bint interruptible  # if not, the product never takes the GIL

# A dense layer, with prepared weights of shape (matrix.depth, matrix.width).
cdef struct DenseLayer:
    Matrix matrix
    Panels dots  # `data` is NULL if they are not used
    char* bias
    Activation activation
    Arena memory

cdef bint prepare_dense(
    DenseLayer* layer, const Kernels* kernels, Strided weight, Py_ssize_t inputs,
    Py_ssize_t outputs, const char* bias, Precision precision,
) noexcept nogil
cdef void release_dense(DenseLayer* layer) noexcept nogil
cdef double dense_nanoseconds(const Matrix* matrix, Py_ssize_t rows) noexcept nogil
cdef Status run_dense(const DenseProduct* dense) noexcept nogil
cdef Status run_groups(
    const DenseLayer** layers, Py_ssize_t count, const char* x, Py_ssize_t rows, char* out
) noexcept nogil


cdef inline DenseProduct dense_product(
    const DenseLayer* layer, const char* x, Py_ssize_t rows, char* out, bint interruptible
) noexcept nogil:
    """Describe a layer's product for a contiguous `x` and `out`."""
    cdef const Matrix* matrix = &layer.matrix
    cdef Py_ssize_t size = matrix.kernels.itemsize
    cdef const Panels* dots = NULL
    if layer.dots.data:
        dots = &layer.dots
    return DenseProduct(
        matrix=matrix, dots=dots, bias=layer.bias, activation=layer.activation, x=x,
        x_stride=matrix.depth * size, rows=rows, out=out, out_stride=matrix.width * size,
        out_width=matrix.width, interruptible=interruptible,
    )
