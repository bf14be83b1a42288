"""Finds the gradients of a dense layer.

The rows are cut into parts by the shapes alone, and the parts' sums are added in order. So the bits
do not depend on the thread count. A task sums one band of outputs over one part of the rows.
"""

from libc.string cimport memset

from seqkern._base.arena cimport Arena, allocate, release, reserve, round_up
from seqkern._base.parallel cimport run_chunks, run_interruptible_chunks, team_size
from seqkern._base.platform cimport FLUSH_SUBNORMALS
from seqkern._base.signals cimport poll_signals
from seqkern._base.status cimport DONE, OUT_OF_MEMORY, RAISED
from seqkern._engine.linear cimport sums
from seqkern._engine.linear.dense cimport (
    DenseLayer,
    DenseProduct,
    dense_product,
    prepare_dense,
    release_dense,
    run_dense,
)
from seqkern._engine.linear.sums cimport OuterProducts, Sum
from seqkern._simd.cell_table cimport IDENTITY
from seqkern._simd.table cimport FULL, Strided

# Rows per block: each block reads and writes the weight's gradient once.
cdef Py_ssize_t BLOCK_ROWS = 192
# Outputs in one task. Each task packs its rows of x again, which then costs a few percent.
cdef Py_ssize_t BAND_OUTPUTS = 192
# A task cannot pause for Ctrl-C, so it takes its blocks in rounds of about this long.
cdef double ROUND_NANOSECONDS = 2e7

cdef enum:
    MOST_PARTS = 64  # enough for a large machine

cdef struct Job:
    const DenseBackward* run
    const char* grad  # of the activation's argument
    Py_ssize_t parts
    Py_ssize_t bands
    Py_ssize_t first_block, stop_block  # of each part, in this round
    Sum weight_sums[MOST_PARTS]
    Sum bias_sums[MOST_PARTS]
    char* zeros
    char* panels
    Py_ssize_t panel_bytes  # per thread


cdef inline Py_ssize_t first_row(const Job* job, Py_ssize_t part) noexcept nogil:
    return job.run.rows // job.parts * part + min(part, job.run.rows % job.parts)


cdef inline Py_ssize_t blocks_in(const Job* job, Py_ssize_t part) noexcept nogil:
    return (first_row(job, part + 1) - first_row(job, part) + BLOCK_ROWS - 1) // BLOCK_ROWS


cdef void activation_backward(
    void* task, Py_ssize_t first, Py_ssize_t stop, int _thread
) noexcept nogil:
    """Turn numbers [first, stop) of grad_y into gradients of the activation's argument."""
    cdef const Job* job = <const Job*>task
    cdef const DenseBackward* run = job.run
    cdef Py_ssize_t skipped = first * run.kernels.itemsize
    run.kernels.activation_gradient(run.activation, run.y + skipped, run.grad_y + skipped,
                                    <char*>job.grad + skipped, stop - first)


cdef void sum_band(const Job* job, Py_ssize_t part, Py_ssize_t band, int thread) noexcept nogil:
    """Add this round's blocks of one part to a band of its weight and bias sums."""
    cdef const DenseBackward* run = job.run
    cdef Py_ssize_t size = run.kernels.itemsize, block, row
    cdef double one64 = 1
    cdef float one32 = 1
    cdef OuterProducts p
    p.left_stride, p.zeros, p.prefetch = run.outputs * size, job.zeros, NULL
    p.first, p.stop = run.outputs * band // job.bands, run.outputs * (band + 1) // job.bands
    p.panels = job.panels + thread * job.panel_bytes
    for block in range(job.first_block, min(job.stop_block, blocks_in(job, part))):
        row = first_row(job, part) + block * BLOCK_ROWS
        p.count = min(BLOCK_ROWS, first_row(job, part + 1) - row)
        p.left = job.grad + row * p.left_stride
        p.right, p.right_stride = run.x + row * run.inputs * size, run.inputs * size
        sums.add_outer_products(&job.weight_sums[part], block, &p)
        if run.grad_bias:  # a bias is the weight of an input that is always 1
            p.right, p.right_stride = <const char*>&one32 if size == 4 else <const char*>&one64, 0
            sums.add_outer_products(&job.bias_sums[part], block, &p)


cdef void sum_bands(void* task, Py_ssize_t first, Py_ssize_t stop, int thread) noexcept nogil:
    cdef const Job* job = <const Job*>task
    cdef Py_ssize_t i
    for i in range(first, stop):
        sum_band(job, i // job.bands, i % job.bands, thread)


cdef Status sum_in_rounds(Job* job, double nanoseconds, int threads) noexcept nogil:
    """Fill all the parts' sums, and check for Ctrl-C between rounds."""
    cdef Py_ssize_t tasks = job.parts * job.bands, blocks = blocks_in(job, 0)
    cdef Py_ssize_t rounds = min(blocks, 1 + <Py_ssize_t>(nanoseconds / tasks / ROUND_NANOSECONDS))
    cdef Py_ssize_t i
    for i in range(rounds):
        job.first_block, job.stop_block = blocks * i // rounds, blocks * (i + 1) // rounds
        if i and poll_signals() != DONE or run_interruptible_chunks(
            sum_bands, job, tasks, nanoseconds / tasks / rounds, threads, FLUSH_SUBNORMALS
        ) != DONE:
            return RAISED
    return DONE


cdef void add_up_parts(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    """Add the parts' sums, in order, into outputs [first, stop) of grad_weight and grad_bias."""
    cdef const Job* job = <const Job*>task
    cdef const DenseBackward* run = job.run
    cdef Py_ssize_t part, blocks
    for part in range(job.parts):
        blocks = blocks_in(job, part)
        sums.collect(&job.weight_sums[part], blocks, first, stop, run.grad_weight, part > 0)
        if run.grad_bias:
            sums.collect(&job.bias_sums[part], blocks, first, stop, run.grad_bias, part > 0)


cdef void lay_out_job(Job* job, Arena* arena, int threads) noexcept nogil:
    cdef const DenseBackward* run = job.run
    cdef Py_ssize_t size = run.kernels.itemsize, part
    cdef Py_ssize_t row_bytes = round_up(max(1, run.inputs), run.kernels.vlen) * size
    cdef bint long_run = blocks_in(job, 0) > sums.BLOCKS_PER_STRETCH
    job.grad = run.grad_y
    if run.activation != IDENTITY:
        job.grad = reserve(arena, run.rows * run.outputs * size)
    for part in range(job.parts):
        sums.lay_out(&job.weight_sums[part], arena, run.kernels, run.outputs, run.inputs, long_run,
                     NULL if part else run.grad_weight)
        sums.lay_out(&job.bias_sums[part], arena, run.kernels, run.outputs, 1, long_run, NULL)
    job.zeros, job.panel_bytes = reserve(arena, row_bytes), min(BLOCK_ROWS, run.rows) * row_bytes
    job.panels = reserve(arena, threads * job.panel_bytes)
    if arena.allocation:
        memset(job.zeros, 0, row_bytes)


cdef Status write_grad_x(const DenseBackward* run, const char* grad) noexcept nogil:
    """Write grad_x = grad @ weight."""
    cdef Py_ssize_t size = run.kernels.itemsize
    cdef Strided transposed = Strided(data=run.weight, depth_stride=run.inputs * size,
                                      column_stride=size)
    cdef DenseLayer layer
    if not prepare_dense(&layer, run.kernels, transposed, run.outputs, run.inputs, NULL, FULL):
        return OUT_OF_MEMORY
    cdef DenseProduct product = dense_product(&layer, grad, run.rows, run.grad_x, True)
    cdef Status status = run_dense(&product)
    release_dense(&layer)
    return status


cdef Status run_dense_backward(const DenseBackward* run) noexcept nogil:
    cdef Py_ssize_t numbers = run.rows * run.outputs
    # As in dense_nanoseconds(): 200 bytes of weights a nanosecond.
    cdef double nanoseconds = 1 + numbers * (run.inputs + 16.0) * run.kernels.itemsize / 200
    cdef Arena arena = Arena(NULL, 0)
    cdef Job job
    # Each part has enough rows that its own sums add little memory or time.
    job.run, job.parts = run, run.rows // (BLOCK_ROWS + 8 * min(run.inputs + 16, run.outputs))
    job.parts = max(1, min(job.parts, <Py_ssize_t>MOST_PARTS))
    cdef int threads = team_size(nanoseconds, job.parts * run.outputs)
    job.bands = max(1 + run.outputs // BAND_OUTPUTS, (threads + job.parts - 1) // job.parts)
    lay_out_job(&job, &arena, threads)
    if not allocate(&arena):
        return OUT_OF_MEMORY
    lay_out_job(&job, &arena, threads)
    if run.activation != IDENTITY:
        run_chunks(activation_backward, &job, numbers, 1 << 16, team_size(numbers / 2.0, numbers))
    cdef Status status = sum_in_rounds(&job, nanoseconds, threads)
    if status == DONE:
        run_chunks(add_up_parts, &job, run.outputs, 16, team_size(
            (job.parts - 1) * run.outputs * (run.inputs / 4.0), run.outputs
        ))
        status = write_grad_x(run, job.grad)
    release(&arena)
    return status
