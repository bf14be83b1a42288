from seqkern._loops.memory cimport Arena
from seqkern._simd.table cimport Kernels, Panels, Precision, Product, Strided

cdef enum:
    # Up to this many rows, reading the weights in place for each beats making panels once.
    FEW_ROWS = 4

cdef enum Backend:
    TILE  # panels, and our register tile
    INTEGERS  # panels of int16 or int8, and the tile
    GEMM  # panels, and BLAS
    GEMV  # the caller's memory, and BLAS: for so few rows that panels would not repay their copy

# Up to three (depth, width) blocks side by side, one per gate, each padded to whole vectors.
cdef struct Matrix:
    const Kernels* kernels
    Backend backend
    Panels panels
    Py_ssize_t width
    int count
    Strided blocks[3]
    bint finite
    char* workspace  # for filling integer panels


cdef inline Product plain_product(
    const Matrix* matrix, const char* left, Py_ssize_t left_stride, Py_ssize_t rows,
    const char* start, Py_ssize_t start_stride, char* out, Py_ssize_t out_stride,
) noexcept nogil:
    """out = start + left @ matrix, in all columns, for a row-major `left`."""
    return Product(left, left_stride, matrix.kernels.itemsize, rows, start, start_stride, out,
                   out_stride, 0, matrix.panels.columns, False, False, NULL, NULL)


cdef void lay_out_matrix(
    Matrix* matrix, Arena* arena, const Kernels* kernels, Py_ssize_t depth, Py_ssize_t width,
    int count, bint few_rows, Precision precision=*,
) noexcept nogil
cdef void fill_matrix(Matrix* matrix, const Strided* blocks, bint threaded) noexcept nogil
cdef Py_ssize_t workspace_bytes(const Matrix* matrix, Py_ssize_t rows) noexcept nogil
cdef void multiply(const Matrix* matrix, const Product* product) noexcept nogil
