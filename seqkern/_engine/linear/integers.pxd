from seqkern._base.arena cimport Arena
from seqkern._simd.table cimport Kernels, Panels, Precision, Product, Strided

# One integer form of a matrix. A row's squared error, as a share of the squared bound, is
# per_scale * (the row's scale)^2 + per_squares * (its squared norm).
cdef struct ErrorModel:
    float per_scale
    float per_squares

# A matrix in every precision from float32 to `coarsest`.
cdef struct Formats:
    Precision coarsest
    Panels panels[3]  # by precision
    ErrorModel errors[3]
    float* factors  # per input: the integer weights are divided by it, and the rows multiplied
    char* scratch  # for filling


cdef inline bint repay(Py_ssize_t depth, Py_ssize_t columns) noexcept nogil:
    # In a smaller matrix, scaling the rows costs more than integers save. In a deeper one, int8
    # sums could overflow.
    return 32 <= depth <= 65536 and columns >= 48 and depth * columns >= 6144


cdef void lay_out(Formats* formats, Arena* arena) noexcept nogil
cdef void fill(
    const Kernels* kernels, Formats* formats, const Strided* blocks, int count, Py_ssize_t width
) noexcept nogil
cdef Py_ssize_t bounded_workspace(const Formats* formats, Py_ssize_t rows) noexcept nogil
cdef void multiply_bounded(
    const Kernels* kernels, const Formats* formats, const Product* p
) noexcept nogil
