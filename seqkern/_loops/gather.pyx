"""Copies selected rows."""

from libc.stdint cimport int64_t

from seqkern._loops.indices cimport ROW_BUFFER, resolve
from seqkern._loops.memory cimport CACHE_LINE, NEAR_CACHE_BYTES
from seqkern._loops.rows cimport prefetch_row, run_copy, take_rows


cdef inline bint is_cold(const Gather* job) noexcept nogil:
    return job.selection.rows * job.row_bytes > NEAR_CACHE_BYTES


cdef void gather_range(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    cdef const Gather* job = <const Gather*>task
    cdef Py_ssize_t size = job.row_bytes, per_block = job.selection.count
    cdef Py_ssize_t block_bytes = job.selection.rows * size
    cdef Py_ssize_t entry = first % per_block, count, resolved = -1
    cdef const char* block = job.source + first // per_block * block_bytes
    cdef int64_t buffer[ROW_BUFFER]
    cdef const int64_t* rows = NULL
    # When most lines of a small block are wanted, it is quicker to fetch the next one in order.
    cdef bint dense = job.blocks > 1 and not is_cold(job) and per_block * CACHE_LINE > block_bytes
    while first < stop:
        count = min(<Py_ssize_t>ROW_BUFFER, per_block - entry, stop - first)
        if entry != resolved:
            rows, resolved = resolve(&job.selection, entry, count, buffer), entry
        if dense:
            prefetch_row(block + block_bytes, block_bytes)
        take_rows(job.target + first * size, size, block, size, rows, count, size, is_cold(job))
        first, entry = first + count, entry + count
        if entry == per_block:
            block, entry = block + block_bytes, 0


cdef void gather(const Gather* job) noexcept nogil:
    if job.row_bytes:
        # A row costs at least its index, and a cold one a wait for a line or two.
        run_copy(gather_range, <void*>job, job.blocks * job.selection.count,
                 job.row_bytes + (CACHE_LINE if is_cold(job) else 8))
