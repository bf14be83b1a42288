"""Prepares a weight matrix, and chooses the back end that multiplies by it.

Weights that are prepared once go to the tile. Weights that serve one small call go to BLAS where
they lie, as does everything in a build with no vectors.
"""

import importlib

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int64_t

from seqkern._base.arena cimport reserve, round_up
from seqkern._base.choices cimport BLAS_IN_PLACE, LEAST_FOR_BLAS, decide
from seqkern._base.parallel cimport run_chunks, team_size
from seqkern._base.platform cimport shared_add
from seqkern._engine.linear cimport integers
from seqkern._engine.linear.blas cimport GEMM_ROWS, GEMV_ROWS, Blas, BlasProduct
from seqkern._engine.ragged.rows cimport copy_rows
from seqkern._simd.table cimport FULL

# Above this depth or width, no useful piece of a product is small enough to stay on one thread.
cdef Py_ssize_t MOST_FOR_BLAS = 15000
# Columns packed by one task: whole vectors, and a kilobyte of each row for the prefetcher.
cdef Py_ssize_t STRIP_COLUMNS = 256
# This is four times the real pace of packing, so that a team packs only what no core's cache would
# hold. Reading a smaller matrix from the core that packed it takes longer than the team saves.
cdef double PACKED_PER_NANOSECOND = 40

cdef const Blas* blas = NULL
cdef bint only_blas = False


cdef int load_blas() except -1:
    global blas
    if blas == NULL:
        module = importlib.import_module("seqkern._engine.linear.blas")
        blas = <const Blas*>PyCapsule_GetPointer(module.table, "seqkern.Blas")
    return 0


def use_only_blas() -> None:
    """Give BLAS every matrix from now on that is large enough for it."""
    global only_blas
    load_blas()
    only_blas = True


cdef bint blas_takes_all() noexcept nogil:
    return only_blas


cdef bint blas_beats_packing(Py_ssize_t weights, Py_ssize_t rows, Py_ssize_t steps) except -1:
    """True if BLAS on the weights in place is quicker than packing them for the tile.

    The matrix has that many weights, serves `rows` rows in `steps` products, and is then dropped.
    The answer is lay_out_matrix()'s `in_place`.
    """
    if weights < LEAST_FOR_BLAS or rows > GEMM_ROWS or steps > GEMV_ROWS:
        return False
    load_blas()
    return decide(BLAS_IN_PLACE, rows <= GEMV_ROWS or blas.has_small_gemm)


cdef Py_ssize_t workspace_bytes(const Matrix* matrix, Py_ssize_t rows) noexcept nogil:
    """Return the bytes that a product of that many rows needs in Product.workspace."""
    if matrix.precision == FULL:
        return 0
    return integers.bounded_workspace(matrix.formats, rows)


cdef void lay_out_matrix(
    Matrix* matrix, Arena* arena, const Kernels* kernels, Py_ssize_t depth, Py_ssize_t width,
    int count, bint in_place, Precision precision=FULL,
) noexcept nogil:
    """Choose a back end and reserve its memory. The weights must outlive the matrix.

    Unless it is `in_place`, any smaller matrix fits that memory too, whichever back end it gets.
    """
    matrix.kernels, matrix.depth, matrix.width, matrix.count = kernels, depth, width, count
    matrix.columns = count * round_up(width, kernels.vlen)
    precision = kernels.served[<int>precision] if integers.repay(depth, count * width) else FULL
    matrix.precision, matrix.backend, matrix.formats = precision, TILE, NULL
    if precision != FULL:
        matrix.formats = integers.reserve_formats(arena, depth)
        return
    if in_place or only_blas:
        if depth * width * count >= LEAST_FOR_BLAS and max(depth, width) <= MOST_FOR_BLAS:
            matrix.backend = BLAS
            if in_place:
                return
    matrix.panels = Panels(
        data=reserve(arena, depth * matrix.columns * kernels.itemsize), depth=depth,
        columns=matrix.columns, scales=NULL, offsets=NULL,
    )


cdef struct Filling:
    const Matrix* matrix
    Py_ssize_t strips  # per block
    int64_t not_finite


cdef void fill_strips(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    """Pack strips [first, stop) into the panels, and count those that are not all finite."""
    cdef Filling* job = <Filling*>task
    cdef const Matrix* matrix = job.matrix
    cdef Py_ssize_t strip, block, skipped
    cdef Strided source
    for strip in range(first, stop):
        block, skipped = strip // job.strips, strip % job.strips * STRIP_COLUMNS
        source = matrix.blocks[block]
        source.data += skipped * source.column_stride
        if not matrix.kernels.pack(
            &matrix.panels, block * (matrix.columns // matrix.count) + skipped,
            min(STRIP_COLUMNS, matrix.width - skipped), &source,
        ):
            shared_add(&job.not_finite, 1)


cdef bint fill_matrix(Matrix* matrix, const Strided* blocks, bint threaded) noexcept nogil:
    """Prepare the weights. Code that is already on a team's thread must not ask for `threaded`.

    Only integers allocate. They give False if out of memory, and need release_matrix() either way.
    """
    cdef Filling job = Filling(matrix, (matrix.width + STRIP_COLUMNS - 1) // STRIP_COLUMNS, 0)
    cdef Py_ssize_t strips = matrix.count * job.strips, i
    cdef double nanoseconds = matrix.depth * matrix.columns / PACKED_PER_NANOSECOND
    cdef bint filled
    for i in range(matrix.count):
        matrix.blocks[i] = blocks[i]
    if matrix.precision != FULL:
        filled = integers.fill(matrix.formats, matrix.kernels, matrix.precision, blocks,
                               matrix.count, matrix.depth, matrix.width)
        matrix.finite = matrix.formats.finite
        return filled
    if matrix.backend == TILE:
        run_chunks(fill_strips, &job, strips, 1, team_size(nanoseconds, strips) if threaded else 1)
    matrix.finite = matrix.backend == TILE and not job.not_finite
    return True


cdef void release_matrix(Matrix* matrix) noexcept nogil:
    if matrix.precision != FULL:
        integers.release_formats(matrix.formats)


cdef void multiply(const Matrix* matrix, const Product* product) noexcept nogil:
    """Run a product on the matrix's back end, on the calling thread."""
    if product.rows == 0 or product.first >= product.stop:
        return
    if matrix.precision != FULL:
        integers.multiply_bounded(matrix.formats, matrix.precision, product)
        return
    if matrix.backend == TILE and matrix.depth:
        matrix.kernels.multiply[<int>FULL](&matrix.panels, product)
        return
    cdef Py_ssize_t size = matrix.kernels.itemsize, skipped = product.first * size
    if product.start != product.out and not product.add_to_out:
        copy_rows(product.out + skipped, product.out_stride, product.start + skipped,
                  product.start_stride, product.rows, product.stop * size - skipped)
    if matrix.backend == BLAS:
        add_by_blas(matrix, product)


cdef void add_by_blas(const Matrix* matrix, const Product* p) noexcept nogil:
    """Add left @ matrix to `out`, block by block, cut at multiples of BLAS_COLUMNS."""
    cdef Py_ssize_t size = matrix.kernels.itemsize, padded = matrix.columns // matrix.count
    cdef Py_ssize_t low, high, start
    cdef BlasProduct part
    cdef int i
    part.itemsize, part.rows, part.depth, part.left = size, p.rows, matrix.depth, p.left
    part.left_stride, part.left_depth_stride = p.left_stride, p.left_depth_stride
    part.out_stride = p.out_stride
    for i in range(matrix.count):
        start = i * padded
        low, high = max(p.first, start), min(p.stop, start + matrix.width)
        while low < high:
            part.columns = min(high, round_up(low + 1, BLAS_COLUMNS)) - low
            part.right, part.out = matrix.blocks[i], p.out + low * size
            part.right.data += (low - start) * part.right.column_stride
            blas.add_product(&part)
            low += part.columns
