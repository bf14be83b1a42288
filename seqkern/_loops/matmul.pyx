"""The seam between the GRU loops and whatever multiplies matrices fastest here."""

from libc.stdint cimport int32_t, int64_t

from seqkern._loops cimport blas, integer_panels
from seqkern._loops.memory cimport reserve, round_up
from seqkern._loops.platform cimport shared_add
from seqkern._loops.rows cimport copy_rows
from seqkern._loops.threads cimport run_chunks, team_size
from seqkern._simd.table cimport FULL, words_for

# Below this many weights, a BLAS call's fixed cost outweighs its arithmetic on a few rows.
cdef Py_ssize_t LEAST_FOR_BLAS = 96 * 96
# Above this depth or width, one row of one panel is no longer a small product for OpenBLAS.
cdef Py_ssize_t MOST_FOR_BLAS = 15000
# Columns packed by one task: whole vectors, and a kilobyte of each row for the prefetcher.
cdef Py_ssize_t STRIP_COLUMNS = 256
# The pace of packing, set high because a thread that did not pack a panel must fetch it later.
cdef double PACKED_PER_NANOSECOND = 6

cdef bint gemm_at_peak = False


def prefer_gemm(bint prefer) -> None:
    """Choose the back end of matrices prepared from now on."""
    global gemm_at_peak
    gemm_at_peak = prefer


cdef inline bint repays_integers(Py_ssize_t depth, Py_ssize_t columns) noexcept nogil:
    # In a smaller matrix, scaling the rows costs more than integers save. In a deeper one, int8
    # sums could overflow.
    return 32 <= depth <= 65536 and columns >= 48 and depth * columns >= 6144


cdef Py_ssize_t workspace_bytes(const Matrix* matrix, Py_ssize_t rows) noexcept nogil:
    """What a product of that many rows needs in Product.workspace."""
    return integer_panels.workspace_bytes(&matrix.panels, rows) if matrix.backend == INTEGERS else 0


cdef void lay_out_matrix(
    Matrix* matrix, Arena* arena, const Kernels* kernels, Py_ssize_t depth, Py_ssize_t width,
    int count, bint few_rows, Precision precision=FULL,
) noexcept nogil:
    """Choose a back end and reserve its memory. With `few_rows`, the weights may be borrowed."""
    matrix.kernels = kernels
    matrix.width = width
    matrix.count = count
    cdef Py_ssize_t columns = count * round_up(width, kernels.lanes)
    matrix.panels = Panels(NULL, depth, columns, FULL, NULL, NULL)
    matrix.backend = TILE
    if precision != FULL and repays_integers(depth, count * width):
        matrix.backend, matrix.panels.precision = INTEGERS, precision
        matrix.panels.steps = <float*>reserve(arena, columns * sizeof(float))
        matrix.panels.offsets = <int32_t*>reserve(arena, columns * sizeof(int32_t))
        matrix.workspace = reserve(arena, workspace_bytes(matrix, 1))
    elif depth * width * count >= LEAST_FOR_BLAS and max(depth, width) <= MOST_FOR_BLAS:
        matrix.backend = GEMV if few_rows else GEMM if gemm_at_peak else TILE
    if matrix.backend != GEMV:
        matrix.panels.data = reserve(
            arena, words_for(matrix.panels.precision, depth) * columns * kernels.itemsize
        )


cdef struct Filling:
    const Matrix* matrix
    Py_ssize_t strips  # per block
    int64_t not_finite


cdef void fill_strips(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    cdef Filling* job = <Filling*>task
    cdef const Matrix* matrix = job.matrix
    cdef Py_ssize_t strip, block, skipped, column, count
    cdef Strided source
    cdef bint finite
    for strip in range(first, stop):
        block, skipped = strip // job.strips, strip % job.strips * STRIP_COLUMNS
        column = block * (matrix.panels.columns // matrix.count) + skipped
        count, source = min(STRIP_COLUMNS, matrix.width - skipped), matrix.blocks[block]
        source.data += skipped * source.column_stride
        if matrix.backend == INTEGERS:
            finite = integer_panels.fill(
                matrix.kernels, &matrix.panels, column, count, source, matrix.workspace
            )
        else:
            finite = matrix.kernels.pack(&matrix.panels, column, count, &source)
        if not finite:
            shared_add(&job.not_finite, 1)


cdef void fill_matrix(Matrix* matrix, const Strided* blocks, bint threaded) noexcept nogil:
    """Code that is already on a team's thread must not ask for `threaded`."""
    cdef Filling job = Filling(matrix, (matrix.width + STRIP_COLUMNS - 1) // STRIP_COLUMNS, 0)
    cdef Py_ssize_t strips = matrix.count * job.strips, i
    cdef int threads = 1
    for i in range(matrix.count):
        matrix.blocks[i] = blocks[i]
    if threaded and matrix.backend != INTEGERS:  # those have one workspace
        threads = team_size(
            matrix.panels.depth * matrix.panels.columns / PACKED_PER_NANOSECOND, strips
        )
    if matrix.backend != GEMV:
        run_chunks(fill_strips, &job, strips, 1, threads)
    matrix.finite = matrix.backend != GEMV and not job.not_finite


cdef void multiply(const Matrix* matrix, const Product* product) noexcept nogil:
    if product.rows == 0 or product.first >= product.stop:
        return
    if matrix.backend == TILE and matrix.panels.depth:
        matrix.kernels.multiply[<int>FULL](&matrix.panels, product)
        return
    if matrix.backend == INTEGERS:
        integer_panels.multiply(matrix.kernels, &matrix.panels, product[0])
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
