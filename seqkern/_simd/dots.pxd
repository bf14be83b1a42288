# Multiplies by a few columns as dot products, since the tile would leave most of each vector empty.
#
# Every sum has the same order whatever the rows beside it, so a row's bits depend on it alone.

from seqkern._base.platform cimport prefetch
from seqkern._simd.table cimport Panels, Product
from seqkern._simd.vector cimport VLEN, fma, if_less, load, positions, real, splat, total, vec

cdef enum:
    # Nine sums and three rows' inputs fit every register file, and hide the latency of a sum.
    DOT_ROWS = 3
    DOT_COLUMNS = 3


cdef inline void add_products(
    vec* sums, const real** rows, const real* weights, Py_ssize_t stride, Py_ssize_t at,
    int columns, Py_ssize_t repeated, Py_ssize_t ahead,
) noexcept nogil:
    """Add one vector of each row, times one of each column, to the sums.

    Its first `repeated` elements are skipped, since they were in the vector before.
    """
    cdef vec x
    cdef int i, j
    for i in range(DOT_ROWS):
        x = load(rows[i] + at)
        prefetch(<const char*>(<size_t>(rows[i] + at) + ahead))
        if repeated:
            x = if_less(positions(), splat(repeated), splat(0), x)
        for j in range(columns):
            sums[i * columns + j] = fma(x, load(weights + j * stride + at), sums[i * columns + j])


cdef inline void dot_tile(
    const Panels* matrix, const Product* p, Py_ssize_t row, Py_ssize_t column, int columns
) noexcept nogil:
    """Compute DOT_ROWS rows by `columns` columns of the result."""
    cdef vec sums[DOT_ROWS * DOT_COLUMNS]
    cdef const real* rows[DOT_ROWS]
    cdef Py_ssize_t depth = matrix.depth, stride = (depth + VLEN - 1) // VLEN * VLEN, block
    cdef const real* weights = <const real*>matrix.data + column * stride
    cdef Py_ssize_t ahead = 2 * DOT_ROWS * p.left_stride  # bytes to the rows that are prefetched
    cdef real* out
    cdef int i, j
    for i in range(DOT_ROWS):  # past the end, the last row is simply done again
        rows[i] = <const real*>(p.left + min(row + i, p.rows - 1) * p.left_stride)
        for j in range(columns):
            sums[i * columns + j] = splat(0)
    for block in range(depth // VLEN):
        add_products(sums, rows, weights, stride, block * VLEN, columns, 0, ahead)
    if stride > depth:
        add_products(sums, rows, weights, stride, depth - VLEN, columns, stride - depth, ahead)
    for i in range(DOT_ROWS):
        out = <real*>(p.out + min(row + i, p.rows - 1) * p.out_stride) + column
        for j in range(columns):
            out[j] = total(sums[i * columns + j]) + (<const real*>p.start)[column + j]


cdef inline void multiply_by_dots(const Panels* matrix, const Product* p) noexcept nogil:
    """Compute a product with one dot product for each result.

    `matrix` must have a padded row of finite weights for each column, and depth >= VLEN. `start`
    must be a bias. Nothing is written past column `stop`.
    """
    cdef Py_ssize_t block, column
    for block in range((p.rows + DOT_ROWS - 1) // DOT_ROWS):
        column = p.first
        while column + DOT_COLUMNS <= p.stop:
            dot_tile(matrix, p, block * DOT_ROWS, column, DOT_COLUMNS)
            column += DOT_COLUMNS
        if p.stop - column == 2:
            dot_tile(matrix, p, block * DOT_ROWS, column, 2)
        elif p.stop - column == 1:
            dot_tile(matrix, p, block * DOT_ROWS, column, 1)
