from seqkern._base.arena cimport Arena
from seqkern._engine.linear.blas cimport BLAS_COLUMNS
from seqkern._engine.linear.integers cimport Formats
from seqkern._simd.cell_table cimport MOST_GATES
from seqkern._simd.table cimport Kernels, Panels, Precision, Product, Strided, words_for

cdef enum Backend:
    TILE  # panels, and our register tile
    BLAS  # the caller's memory

# A weight matrix: `count` (depth, width) blocks side by side, each padded to whole vectors.
cdef struct Matrix:
    const Kernels* kernels
    Backend backend
    Py_ssize_t depth
    Py_ssize_t columns  # with the padding
    Py_ssize_t width
    int count
    Strided blocks[MOST_GATES]
    Precision precision
    Panels panels  # in full precision
    Formats* formats  # in any other; copies of the struct share them
    bint finite  # known to hold no infinity or NaN


cdef inline Product plain_product(
    const Matrix* matrix, const char* left, Py_ssize_t left_stride, Py_ssize_t rows,
    const char* bias, char* out, Py_ssize_t out_stride,
) noexcept nogil:
    """Describe out = bias + left @ matrix, in all columns, for a row-major `left`."""
    return Product(
        left=left, left_stride=left_stride, left_depth_stride=matrix.kernels.itemsize, rows=rows,
        start=bias, start_stride=0, start_is_column=False, out=out, out_stride=out_stride, first=0,
        stop=matrix.columns, last_panel_first=False, add_to_out=False, workspace=NULL,
        left_scales=NULL, prefetch=NULL,
    )


cdef inline Py_ssize_t column_unit(const Matrix* matrix) noexcept nogil:
    """Return the number of columns at whose multiples a product may be split."""
    return matrix.kernels.panel_columns if matrix.backend == TILE else BLAS_COLUMNS


cdef inline Py_ssize_t weight_bytes(const Matrix* matrix) noexcept nogil:
    """Return how many bytes of the matrix a product reads."""
    cdef Py_ssize_t words = words_for(matrix.precision, matrix.depth)
    return words * matrix.columns * matrix.kernels.itemsize


cdef bint blas_takes_all() noexcept nogil
cdef bint blas_beats_packing(Py_ssize_t weights, Py_ssize_t rows, Py_ssize_t steps) except -1
cdef void lay_out_matrix(
    Matrix* matrix, Arena* arena, const Kernels* kernels, Py_ssize_t depth, Py_ssize_t width,
    int count, bint in_place, Precision precision=*,
) noexcept nogil
cdef bint fill_matrix(Matrix* matrix, const Strided* blocks, bint threaded) noexcept nogil
cdef void release_matrix(Matrix* matrix) noexcept nogil
cdef Py_ssize_t workspace_bytes(const Matrix* matrix, Py_ssize_t rows) noexcept nogil
cdef void multiply(const Matrix* matrix, const Product* product) noexcept nogil
