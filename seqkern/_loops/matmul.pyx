"""The seam between the GRU loops and whatever multiplies matrices fastest here."""

from seqkern._loops cimport blas
from seqkern._loops.memory cimport reserve, round_up
from seqkern._loops.rows cimport copy_rows

# Below this many weights, a BLAS call's fixed cost outweighs its arithmetic on a few rows.
cdef Py_ssize_t LEAST_FOR_BLAS = 96 * 96
# Above this depth or width, one row of one panel is no longer a small product for OpenBLAS.
cdef Py_ssize_t MOST_FOR_BLAS = 15000

cdef bint gemm_at_peak = False


def prefer_gemm(bint prefer) -> None:
    """Choose the back end of matrices prepared from now on."""
    global gemm_at_peak
    gemm_at_peak = prefer


cdef void lay_out_matrix(
    Matrix* matrix, Arena* arena, const Kernels* kernels, Py_ssize_t depth, Py_ssize_t width,
    int count, bint few_rows,
) noexcept nogil:
    """Choose a back end and reserve its memory. With `few_rows`, the weights may be borrowed."""
    matrix.kernels = kernels
    matrix.width = width
    matrix.count = count
    matrix.panels = Panels(NULL, depth, count * round_up(width, kernels.lanes))
    matrix.backend = TILE
    if depth * width * count >= LEAST_FOR_BLAS and max(depth, width) <= MOST_FOR_BLAS:
        matrix.backend = GEMV if few_rows else GEMM if gemm_at_peak else TILE
    if matrix.backend != GEMV:
        matrix.panels.data = reserve(arena, depth * matrix.panels.columns * kernels.itemsize)


cdef void fill_matrix(Matrix* matrix, const Strided* blocks) noexcept nogil:
    cdef Py_ssize_t padded = matrix.panels.columns // matrix.count
    cdef int i
    matrix.finite = matrix.backend != GEMV
    for i in range(matrix.count):
        if matrix.backend == GEMV:
            matrix.blocks[i] = blocks[i]
        elif not matrix.kernels.pack(&matrix.panels, i * padded, matrix.width, &blocks[i]):
            matrix.finite = False


cdef void multiply(const Matrix* matrix, const Product* product) noexcept nogil:
    if product.rows == 0 or product.first >= product.stop:
        return
    if matrix.backend == TILE and matrix.panels.depth:
        matrix.kernels.multiply(&matrix.panels, product)
        return
    cdef Py_ssize_t size = matrix.kernels.itemsize, skipped = product.first * size
    if product.start != product.out and not product.add_to_out:
        copy_rows(product.out + skipped, product.out_stride, product.start + skipped,
                  product.start_stride, product.rows, product.stop * size - skipped)
    if matrix.backend == GEMM:
        add_by_panel(matrix, product)
    elif matrix.backend == GEMV:
        add_by_row(matrix, product)


cdef void add_by_panel(const Matrix* matrix, const Product* p) noexcept nogil:
    cdef Py_ssize_t size = matrix.kernels.itemsize, depth = matrix.panels.depth
    cdef Py_ssize_t full = matrix.kernels.panel_columns, i, column, columns
    cdef Py_ssize_t count = (p.stop - p.first + full - 1) // full
    for i in range(count):
        column = p.first + full * (count - 1 - i if p.last_panel_first else i)
        columns = min(full, p.stop - column)
        blas.add_product(size, p.rows, depth, columns, p.left, p.left_stride, p.left_step,
                         matrix.panels.data + column * depth * size, columns * size,
                         p.out + column * size, p.out_stride)


cdef void add_by_row(const Matrix* matrix, const Product* p) noexcept nogil:
    cdef Py_ssize_t size = matrix.kernels.itemsize
    cdef Py_ssize_t padded = matrix.panels.columns // matrix.count, low, high
    cdef Strided block
    cdef int i
    for i in range(matrix.count):
        low, high = max(p.first, i * padded), min(p.stop, i * padded + matrix.width)
        if low < high:
            block = matrix.blocks[i]
            block.data += (low - i * padded) * block.column_stride
            blas.add_product_by_row(size, p.rows, matrix.panels.depth, high - low, p.left,
                                    p.left_stride, block, p.out + low * size, p.out_stride)
