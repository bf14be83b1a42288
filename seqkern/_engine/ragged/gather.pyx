"""Copies selected rows."""

from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy

from seqkern._base.arena cimport CACHE_LINE
from seqkern._base.prefetch cimport NEAR_CACHE_BYTES, SCALAR_RUN, prefetch_row
from seqkern._engine.ragged.indices cimport ROW_BUFFER, resolve
from seqkern._engine.ragged.rows cimport copy_rows, run_copy, take_rows

cdef enum:
    # Copying fewer items than this costs less than the call, so the longer loop goes inside.
    SHORT_RUN = 12
    # Blocks per pass of gather_down_blocks(): the next index finds their lines in the first cache.
    BLOCK_RUN = 128
    # In a table up to this size, prefetching rows of several cache lines costs more than it saves.
    WARM_BYTES = 4 << 20


cdef inline bint is_cold(const Gather* job) noexcept nogil:
    """True if the table is so large that its rows are worth prefetching."""
    cdef Py_ssize_t size = job.width * job.itemsize
    return job.selection.rows * size > (WARM_BYTES if size > CACHE_LINE else NEAR_CACHE_BYTES)


cdef inline bint has_whole_rows(const Gather* job) noexcept nogil:
    """True if each row of the source is contiguous."""
    return job.width == 1 or job.item_stride == job.itemsize


cdef inline void take_from_block(
    const Gather* job, char* target, const char* block, const int64_t* rows, Py_ssize_t count
) noexcept nogil:
    """Copy the listed rows of one block to consecutive rows of `target`."""
    cdef Py_ssize_t item = job.itemsize, size = job.width * item, i
    if has_whole_rows(job):
        take_rows(target, size, block, job.row_stride, rows, count, size, is_cold(job))
    elif job.width < SHORT_RUN:
        for i in range(job.width):
            take_rows(target + i * item, size, block + i * job.item_stride, job.row_stride, rows,
                      count, item, False)
    else:
        for i in range(count):
            if i + 1 < count and 0 < job.item_stride <= CACHE_LINE:
                prefetch_row(block + rows[i + 1] * job.row_stride, job.width * job.item_stride)
            copy_rows(target + i * size, item, block + rows[i] * job.row_stride, job.item_stride,
                      job.width, item)


cdef void gather_range(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    """Fill rows [first, stop) of the target, which are numbered through all the blocks."""
    cdef const Gather* job = <const Gather*>task
    cdef Py_ssize_t per_block = job.selection.count, entry = first % per_block, count
    cdef const char* block = job.source + first // per_block * job.block_stride
    cdef int64_t buffer[ROW_BUFFER]
    cdef const int64_t* rows
    # When most lines of a small block are wanted, it is quicker to prefetch the whole next one.
    cdef bint wants_most = job.blocks > 1 and 0 < job.block_stride < per_block * CACHE_LINE
    while first < stop:
        count = min(<Py_ssize_t>ROW_BUFFER, per_block - entry, stop - first)
        if wants_most and entry == 0:
            prefetch_row(block + job.block_stride, job.block_stride)
        rows = resolve(&job.selection, entry, count, buffer)
        if not rows:
            return
        take_from_block(job, job.target + first * job.width * job.itemsize, block, rows, count)
        first, entry = first + count, entry + count
        if entry == per_block:
            block, entry = block + job.block_stride, 0


cdef inline Py_ssize_t take_in_range(
    const Gather* job, Py_ssize_t entry, Py_ssize_t stop, size_t size, bint wide
) noexcept nogil:
    """Copy scalars until an index is not in [0, rows). Returns the first entry that is left."""
    # Volatile, so that the index that is used is the one that was checked.
    cdef const volatile int64_t* wide_index = <const volatile int64_t*>job.selection.indices.data
    cdef const volatile int32_t* index = <const volatile int32_t*>job.selection.indices.data
    cdef const char* source = job.source
    cdef char* target = job.target
    cdef uint64_t rows = job.selection.rows, row
    cdef int i
    while entry + SCALAR_RUN <= stop:
        for i in range(SCALAR_RUN):
            row = wide_index[entry + i] if wide else index[entry + i]
            if row >= rows:
                return entry
            memcpy(target + (entry + i) * size, source + row * size, size)
        entry += SCALAR_RUN
    return entry


cdef void gather_scalars(void* task, Py_ssize_t first, Py_ssize_t stop, int thread) noexcept nogil:
    """Gather 4- or 8-byte items from one contiguous block.

    Each index is checked as it is used, since copying them first would cost a quarter of the time.
    gather_range() takes over at a negative or bad index, and for the last few.
    """
    cdef const Gather* job = <const Gather*>task
    if job.row_stride == 4 and job.selection.indices.wide:
        first = take_in_range(job, first, stop, 4, True)
    elif job.row_stride == 4:
        first = take_in_range(job, first, stop, 4, False)
    elif job.selection.indices.wide:
        first = take_in_range(job, first, stop, 8, True)
    else:
        first = take_in_range(job, first, stop, 8, False)
    gather_range(task, first, stop, thread)


cdef void gather_down_blocks(
    void* task, Py_ssize_t first, Py_ssize_t stop, int _thread
) noexcept nogil:
    """Gather a few rows from each of many blocks, taking each index through a run of blocks."""
    cdef const Gather* job = <const Gather*>task
    cdef Py_ssize_t size = job.width * job.itemsize, count = job.selection.count, run, k
    cdef int64_t buffer[SHORT_RUN]
    cdef const int64_t* rows = resolve(&job.selection, 0, count, buffer)
    while rows and first < stop:
        run = min(<Py_ssize_t>BLOCK_RUN, stop - first)
        for k in range(count):
            copy_rows(job.target + (first * count + k) * size, count * size,
                      job.source + first * job.block_stride + rows[k] * job.row_stride,
                      job.block_stride, run, size)
        first += run


cdef void gather_rows(const Gather* job) noexcept nogil:
    cdef Py_ssize_t size = job.width * job.itemsize, count = job.selection.count
    # A row's cost, in bytes of plain copying: its own, plus its index or the wait for a cold line.
    cdef Py_ssize_t cost = size + (CACHE_LINE if is_cold(job) else 8)
    if count < SHORT_RUN and 2 * count < job.blocks and size < CACHE_LINE and has_whole_rows(job):
        run_copy(gather_down_blocks, <void*>job, job.blocks, count * cost)
    elif (job.blocks == job.selection.depth == 1 and job.row_stride == size and size in (4, 8)
          and has_whole_rows(job)):
        run_copy(gather_scalars, <void*>job, count, cost)
    else:
        run_copy(gather_range, <void*>job, job.blocks * count, cost)
