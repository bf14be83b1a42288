"""Convolves signals along one axis, by running a dense layer on their overlapping windows."""

from libc.string cimport memcpy, memset

from seqkern._base.arena cimport CACHE_LINE, Arena, allocate, release, reserve, round_up
from seqkern._base.parallel cimport run_chunks, team_size
from seqkern._base.status cimport DONE, OUT_OF_MEMORY
from seqkern._engine.linear.dense cimport DenseProduct, dense_nanoseconds, dense_product, run_dense
from seqkern._engine.linear.matrix cimport TILE
from seqkern._engine.ragged.rows cimport copy_rows

# Windows multiplied at once: whole tiles on every target, and several cache lines of each output.
cdef Py_ssize_t BLOCK_WINDOWS = 96

cdef struct Job:
    const Convolution* convolution
    Py_ssize_t count  # of each signal's windows
    Py_ssize_t channels
    char* scratch
    Py_ssize_t input_bytes  # of a block's input rows; the steps under them take no more
    Py_ssize_t scratch_bytes  # per thread
    Status status


cdef inline void transpose_floats(
    float* target, Py_ssize_t target_stride, const float* source, Py_ssize_t source_stride,
    Py_ssize_t rows, Py_ssize_t columns,
) noexcept nogil:
    """Write the transpose of a (rows, columns) source to `target`. Strides count numbers."""
    cdef Py_ssize_t row, column, i, j
    cdef Py_ssize_t whole_rows = rows // 4 * 4, whole_columns = columns // 4 * 4
    cdef float square[4][4]
    # Squares of four by four, for which compilers find vector shuffles.
    for column in range(0, whole_columns, 4):
        for row in range(0, whole_rows, 4):
            for i in range(4):
                for j in range(4):
                    square[j][i] = source[(row + i) * source_stride + column + j]
            for j in range(4):
                memcpy(target + (column + j) * target_stride + row, square[j], sizeof(square[j]))
    for row in range(whole_rows, rows):
        for column in range(whole_columns):
            target[column * target_stride + row] = source[row * source_stride + column]
    for column in range(whole_columns, columns):
        for row in range(rows):
            target[column * target_stride + row] = source[row * source_stride + column]


cdef void gather_steps(
    const Job* job, Py_ssize_t window, Py_ssize_t windows, float* steps
) noexcept nogil:
    """Copy the steps under some windows of one signal, each with its channels side by side.

    The windows begin with number `window`. Steps in the padding are zeros.
    """
    cdef const Convolution* c = job.convolution
    cdef Py_ssize_t first = window % job.count * c.windows.hop - c.windows.padding_before
    cdef Py_ssize_t stop = first + (windows - 1) * c.windows.hop + c.windows.steps
    cdef Py_ssize_t start = max(first, 0), inside = min(stop, c.length) - start
    cdef const float* signal = c.x + window // job.count * job.channels * c.length
    if inside < stop - first:
        memset(steps, 0, (stop - first) * job.channels * sizeof(float))
    if inside > 0 and job.channels == 1:
        memcpy(steps + start - first, signal + start, inside * sizeof(float))
    elif inside > 0:
        transpose_floats(steps + (start - first) * job.channels, job.channels, signal + start,
                         c.length, job.channels, inside)


cdef Status convolve_block(
    const Job* job, Py_ssize_t first, Py_ssize_t stop, char* scratch
) noexcept nogil:
    """Convolve windows [first, stop) in one product, and write their results to y.

    Windows are numbered through all the signals, so that short signals share a product.
    """
    cdef const Convolution* c = job.convolution
    cdef Py_ssize_t outputs = c.layer.matrix.width, stride = c.layer.matrix.columns
    cdef Py_ssize_t hop_bytes = c.windows.hop * job.channels * sizeof(float), window = first, taken
    cdef char* rows = scratch + job.input_bytes
    cdef float* results = <float*>(rows + job.input_bytes)
    cdef DenseProduct p = dense_product(c.layer, rows, stop - first, <char*>results, False)
    p.out_stride, p.out_width = stride * sizeof(float), outputs if p.dots else stride
    while window < stop:
        taken = min(stop - window, job.count - window % job.count)
        gather_steps(job, window, taken, <float*>scratch)
        if taken == p.rows and p.matrix.backend == TILE:  # BLAS cannot read rows that overlap
            p.x, p.x_stride = scratch, hop_bytes
        else:
            copy_rows(rows + (window - first) * p.x_stride, p.x_stride, scratch, hop_bytes, taken,
                      p.x_stride)
        window += taken
    cdef Status status = run_dense(&p)
    window = first
    while window < stop and status == DONE:
        taken = min(stop - window, job.count - window % job.count)
        transpose_floats(c.y + window // job.count * outputs * job.count + window % job.count,
                         job.count, results + (window - first) * stride, stride, taken, outputs)
        window += taken
    return status


cdef void convolve_blocks(void* task, Py_ssize_t first, Py_ssize_t stop, int thread) noexcept nogil:
    cdef Job* job = <Job*>task
    cdef Py_ssize_t windows = job.convolution.signals * job.count, block
    for block in range(first, stop):
        if convolve_block(job, block * BLOCK_WINDOWS, min(windows, (block + 1) * BLOCK_WINDOWS),
                          job.scratch + thread * job.scratch_bytes) != DONE:
            job.status = OUT_OF_MEMORY


cdef Status run_convolution(const Convolution* c) noexcept nogil:
    """Convolve all the signals, without ever taking the GIL."""
    cdef Py_ssize_t count = window_count(&c.windows, c.length), depth = c.layer.matrix.depth
    cdef Py_ssize_t windows = c.signals * count, rows = min(windows, BLOCK_WINDOWS)
    cdef Py_ssize_t blocks = (windows + BLOCK_WINDOWS - 1) // BLOCK_WINDOWS
    cdef int threads = team_size(dense_nanoseconds(&c.layer.matrix, windows), blocks)
    cdef Arena arena = Arena(NULL, 0)
    cdef Job job
    job.convolution, job.count, job.channels, job.status = c, count, depth // c.windows.steps, DONE
    job.input_bytes = round_up(rows * depth * sizeof(float), CACHE_LINE)
    job.scratch_bytes = 2 * job.input_bytes + round_up(
        rows * c.layer.matrix.columns * sizeof(float), CACHE_LINE
    )
    reserve(&arena, threads * job.scratch_bytes)
    if not allocate(&arena):
        return OUT_OF_MEMORY
    job.scratch = reserve(&arena, 0)
    run_chunks(convolve_blocks, &job, blocks, 1 + blocks // (8 * threads), threads)
    release(&arena)
    return job.status
