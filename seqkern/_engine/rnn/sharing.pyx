"""Divides a pass over a batch among threads, forwards or backwards.

Usually each takes whole sequences. With too few of those, the threads split the products instead:
all take the same steps in lockstep, and each computes some columns of every product.
"""

from libc.stdint cimport uint64_t

from seqkern._base.arena cimport reserve
from seqkern._base.choices cimport (
    LANES_FOR_THE_PEAK,
    LEAST_SPLIT_BYTES,
    MOST_BYTES_IN_OWN_CACHE,
    MOST_SPLITS,
    SPLIT_PRODUCTS,
    decide,
)
from seqkern._base.parallel cimport barrier, run_team, team_size
from seqkern._base.platform cimport flush_subnormals, set_float_mode
from seqkern._engine.linear.prefetcher cimport CACHED_BYTES
from seqkern._engine.linear.matrix cimport column_unit, multiply
from seqkern._engine.ragged.rows cimport copy_rows
from seqkern._engine.rnn.layer cimport largest_matrix
from seqkern._engine.rnn.schedule cimport begin_plan, lanes_per_share, lay_out_queue

# Weights that one core has just packed are in its cache. Another core takes as long to read them
# as to multiply this many rows.
cdef Py_ssize_t ROWS_TO_READ_WEIGHTS = 48
cdef Py_ssize_t MOST_WEIGHTS_IN_ONE_CACHE = 2_000_000  # a larger matrix is packed by a team

cdef struct Job:
    Sharing* sharing
    ShareTask task


cdef void choose_sharing(
    Sharing* sharing, const Layer* layer, const Batch* batch, double row_nanoseconds,
    Py_ssize_t row_bytes, Py_ssize_t block_rows, Py_ssize_t least_rows,
) noexcept nogil:
    """Choose how many shares a pass has, their lanes, and whether they split the products.

    Each row reads and writes `row_bytes`. A block has about `block_rows` rows, and a share of whole
    sequences must get at least `least_rows`.
    """
    # One wide step would gain from a team in a tight loop, but a stream's threads fall asleep
    # between frames, and waking them costs more. So its wait for the weights is not counted.
    cdef Py_ssize_t rows = batch.rows
    if layer.serves_one_pass and largest_matrix(layer) < MOST_WEIGHTS_IN_ONE_CACHE:
        rows -= ROWS_TO_READ_WEIGHTS
    cdef int threads = team_size(rows * row_nanoseconds, batch.rows + MOST_SPLITS)
    cdef Py_ssize_t full_lanes = batch.rows // max(1, batch.longest)
    cdef int by_sequence = max(
        1, min(threads, batch.sequences, full_lanes + 1, batch.rows // least_rows)
    )
    cdef int by_product = min(threads, layer.recurrent_bytes // LEAST_SPLIT_BYTES, <int>MOST_SPLITS)
    # Splitting products costs barriers. It pays if it keeps more threads busy, or just as many
    # where each would otherwise have too few lanes to hide reading all the weights.
    cdef bint starved = (by_sequence > 1 and full_lanes < LANES_FOR_THE_PEAK * by_sequence
                         and layer.recurrent_bytes > MOST_BYTES_IN_OWN_CACHE)
    sharing.split_products = by_product > 1 and decide(
        SPLIT_PRODUCTS, by_product > by_sequence or (by_product == by_sequence and starved)
    )
    sharing.shares = by_product if sharing.split_products else by_sequence
    sharing.lanes = lanes_per_share(
        batch, 1 if sharing.split_products else by_sequence, layer.kernels.tile_rows
    )
    sharing.capacity = max(sharing.lanes, min(block_rows, batch.rows))
    sharing.prefetches = not sharing.split_products and batch.rows * row_bytes > CACHED_BYTES


cdef void lay_out_sharing(
    Sharing* sharing, Arena* arena, const Batch* batch, Py_ssize_t scratch_bytes,
    Py_ssize_t widest_result,
) noexcept nogil:
    """Reserve `scratch_bytes` for each share, and the memory that the shares have in common.

    `widest_result` is the most bytes in a row of any product.
    """
    cdef int i
    sharing.scratch_bytes = scratch_bytes
    sharing.scratch = reserve(arena, sharing.shares * scratch_bytes)
    for i in range(2 * sharing.split_products):
        sharing.exchange[i] = reserve(arena, sharing.capacity * widest_result)
    lay_out_queue(&sharing.queue, arena, batch)


cdef void begin_share(Share* share, Sharing* sharing, int index) noexcept nogil:
    """Put a share at the start of its pass. Its plan must be laid out already."""
    share.sharing, share.finished, share.odd_step = sharing, False, False
    share.writes = index == 0 or not sharing.split_products
    share.layer_index = share.step = 0
    share.prefetcher.prefetch.left = 0
    share.prefetch = &share.prefetcher.prefetch if sharing.prefetches else <Prefetch*>NULL
    if sharing.split_products:
        begin_plan(&share.plan, &sharing.queue, 0, 1)
    else:
        begin_plan(&share.plan, &sharing.queue, index, sharing.shares)


cdef void take_shares(void* task, Thread* thread) noexcept nogil:
    """Run this thread's shares, until they are finished or it must pause."""
    cdef const Job* job = <const Job*>task
    cdef int index = thread.index, count = thread.count
    # If fewer threads came than there are shares, they take several, so the bits stay the same.
    # A split product just has fewer parts.
    cdef int stop = count if job.sharing.split_products else job.sharing.shares
    cdef uint64_t mode = flush_subnormals()
    cdef Share* share
    while index < stop:
        share = <Share*>scratch_of(job.sharing, index)
        share.thread = thread
        share.finished = share.finished or job.task(share)
        if not share.finished:
            break
        index += count
    set_float_mode(mode)


cdef Status run_shares(Sharing* sharing, ShareTask task, bint interruptible) noexcept nogil:
    cdef Job job = Job(sharing, task)
    return run_team(take_shares, &job, sharing.shares, sharing.split_products, interruptible)


cdef void multiply_shared(Share* share, const Matrix* matrix, Product* p) noexcept nogil:
    """Run a product, and leave all its columns in this share's `out`.

    With split products, each thread computes some columns, waits at a barrier, and copies them all.
    """
    cdef Thread* thread = share.thread
    if thread.dismissed:
        return
    # Reversing the panels' order at each step begins with the weights that are still in the cache.
    p.last_panel_first, p.prefetch = share.odd_step, share.prefetch
    if not share.sharing.split_products or thread.count == 1:
        multiply(matrix, p)
        return
    cdef Py_ssize_t unit = column_unit(matrix), units = (matrix.columns + unit - 1) // unit
    cdef Product part = p[0]
    part.first = part_start(share, units, 0) * unit
    part.stop = min(matrix.columns, part_start(share, units, 1) * unit)
    part.out = share.sharing.exchange[thread.barriers % 2]
    part.out_stride = matrix.columns * matrix.kernels.itemsize
    multiply(matrix, &part)
    barrier(thread)
    copy_rows(p.out, p.out_stride, part.out, part.out_stride, p.rows, part.out_stride)
