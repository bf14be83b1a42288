from libc.stdint cimport int64_t

from seqkern._base.arena cimport CACHE_LINE, Arena
from seqkern._base.choices cimport (
    INTEGERS,
    LEAST_INTEGER_COLUMNS,
    LEAST_INTEGER_DEPTH,
    LEAST_INTEGER_WEIGHTS,
    decide,
)
from seqkern._simd.cell_table cimport MOST_GATES
from seqkern._simd.table cimport ErrorModel, Kernels, Panels, Precision, Product, Strided

# A matrix in one precision.
cdef struct Format:
    int64_t state  # for claim(): it is made when a row first needs it
    Arena memory
    Panels panels
    ErrorModel error

cdef enum:
    COUNTERS = 8  # several, since threads that shared one would wait for its cache line

# How many rows a matrix has multiplied, by precision.
cdef struct RowCounts:
    int64_t rows[3]
    char gap[CACHE_LINE]

# A matrix in integers, and in each finer format that its rows have needed.
cdef struct Formats:
    const Kernels* kernels
    Precision coarsest
    Py_ssize_t depth
    Py_ssize_t width  # of a block
    Py_ssize_t columns  # with the padding
    int count
    Strided blocks[MOST_GATES]  # float32, with contiguous columns
    bint finite
    float* factors  # per input: the integer weights are divided by it, and the rows multiplied
    Format formats[3]  # by precision
    RowCounts counts[COUNTERS]


cdef inline bint repay(Py_ssize_t depth, Py_ssize_t columns) noexcept nogil:
    """True if a matrix of this shape should be multiplied in integers.

    In a small one, scaling the rows costs more than integers save. In a very deep one, int8 sums
    could overflow.
    """
    return 4 <= depth <= 65536 and decide(
        INTEGERS, depth >= LEAST_INTEGER_DEPTH and columns >= LEAST_INTEGER_COLUMNS
        and depth * columns >= LEAST_INTEGER_WEIGHTS,
    )


cdef Formats* reserve_formats(Arena* arena, Py_ssize_t depth) noexcept nogil
cdef bint fill(
    Formats* formats, const Kernels* kernels, Precision coarsest, const Strided* blocks, int count,
    Py_ssize_t depth, Py_ssize_t width,
) noexcept nogil
cdef void release_formats(Formats* formats) noexcept nogil
cdef Py_ssize_t bounded_workspace(const Formats* formats, Py_ssize_t rows) noexcept nogil
cdef int64_t rows_taken(const Formats* formats, Precision precision) noexcept nogil
cdef void multiply_bounded(Formats* formats, Precision first, const Product* p) noexcept nogil
