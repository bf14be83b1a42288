"""Sums weight gradients by block, and then by stretch of blocks, to keep their error small."""

from libc.string cimport memset

from seqkern._base.arena cimport reserve, round_up
from seqkern._engine.linear.matrix cimport (
    Matrix,
    blas_takes_all,
    fill_matrix,
    lay_out_matrix,
    multiply,
    plain_product,
)
from seqkern._engine.ragged.rows cimport copy_rows
from seqkern._simd.table cimport Product, Strided

# Rows of a gradient per product: their columns of `left` stay in the cache while the panels pass.
cdef Py_ssize_t BAND_ROWS = 48


cdef Py_ssize_t row_unit() noexcept nogil:
    """Give the number of rows at whose multiples threads may cut a sum.

    BLAS rounds a row by the shape of its product, which must not change when a team disbands.
    """
    return BAND_ROWS if blas_takes_all() else 1


cdef void lay_out(
    Sum* total, Arena* arena, const Kernels* kernels, Py_ssize_t rows, Py_ssize_t width,
    bint long_run, char* result,
) noexcept nogil:
    """Reserve a sum's memory. It runs in `result` itself, if that is given and needs no padding.

    Only a `long_run` gets a settled sum. Any other keeps all its blocks in the running one.
    """
    total.kernels, total.rows, total.width = kernels, rows, width
    total.stride = round_up(width, kernels.vlen) * kernels.itemsize
    total.running = reserve(arena, rows * total.stride)
    total.settled = reserve(arena, rows * total.stride) if long_run else NULL
    if result and width % kernels.vlen == 0:
        total.running = result


cdef void add_rows(
    const Sum* total, char* target, Py_ssize_t stride, const char* source, Py_ssize_t first,
    Py_ssize_t stop, bint begun,
) noexcept nogil:
    """Add rows laid out as the sum's are, or copy them to a target that has not `begun`."""
    cdef Py_ssize_t row
    if begun:
        for row in range(first, stop):
            total.kernels.rows.add_to_row(
                target + row * stride, source + row * total.stride, total.width
            )
    elif target != source:
        copy_rows(target + first * stride, stride, source + first * total.stride, total.stride,
                  stop - first, total.width * total.kernels.itemsize)


cdef inline Py_ssize_t in_stretch(const Sum* total, Py_ssize_t blocks) noexcept nogil:
    """Return how many of the blocks are in the running sum."""
    return blocks % BLOCKS_PER_STRETCH if total.settled else blocks


cdef inline void settle(
    const Sum* total, Py_ssize_t blocks, Py_ssize_t first, Py_ssize_t stop
) noexcept nogil:
    """If the block just added ends a stretch, move the running sum into the settled one."""
    if in_stretch(total, blocks + 1) == 0:
        add_rows(total, total.settled, total.stride, total.running, first, stop,
                 blocks >= BLOCKS_PER_STRETCH)


cdef void add_outer_products(
    const Sum* total, Py_ssize_t blocks, const OuterProducts* p
) noexcept nogil:
    """Add a block's left.T @ right to rows [first, stop) of the sum."""
    cdef Py_ssize_t size = total.kernels.itemsize, low = p.first
    cdef Arena arena = Arena(NULL, <size_t>p.panels)
    cdef Strided right = Strided(p.right, p.right_stride, size)
    cdef Product product
    cdef Matrix matrix
    lay_out_matrix(&matrix, &arena, total.kernels, p.count, total.width, 1, False)
    fill_matrix(&matrix, &right, False)
    while low < p.stop:
        product = plain_product(&matrix, p.left + low * size, size, min(BAND_ROWS, p.stop - low),
                                p.zeros, total.running + low * total.stride, total.stride)
        product.left_depth_stride, product.add_to_out = p.left_stride, in_stretch(total, blocks) > 0
        product.prefetch = p.prefetch
        multiply(&matrix, &product)
        low += BAND_ROWS
    settle(total, blocks, p.first, p.stop)


cdef void add_block(const Sum* total, Py_ssize_t blocks, const char* block) noexcept nogil:
    """Add a block that is already summed, and laid out as the sum is."""
    add_rows(total, total.running, total.stride, block, 0, total.rows,
             in_stretch(total, blocks) > 0)
    settle(total, blocks, 0, total.rows)


cdef bint collect(
    const Sum* total, Py_ssize_t blocks, Py_ssize_t first, Py_ssize_t stop, char* result, bint begun
) noexcept nogil:
    """Add rows [first, stop) to an unpadded result, or overwrite one that has not `begun`.

    Returns whether the result now holds any block. If it does not, those rows are zeros.
    """
    cdef Py_ssize_t size = total.width * total.kernels.itemsize
    if in_stretch(total, blocks):
        add_rows(total, result, size, total.running, first, stop, begun)
        begun = True
    if blocks > in_stretch(total, blocks):
        add_rows(total, result, size, total.settled, first, stop, begun)
        begun = True
    if not begun:
        memset(result + first * size, 0, (stop - first) * size)
    return begun
