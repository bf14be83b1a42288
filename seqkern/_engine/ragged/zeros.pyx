"""Readies a result that begins as zeros."""

from libc.string cimport memset

from seqkern._base.parallel cimport run_chunks, team_size
from seqkern._engine.ragged.rows cimport run_copy

cdef enum:
    PAGE_BYTES = 4096


cdef void clear_range(void* data, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    memset(<char*>data + first, 0, stop - first)


cdef void clear(char* data, Py_ssize_t size) noexcept nogil:
    """Zero `size` bytes, on as many threads as pay."""
    run_copy(clear_range, data, size, 1)


cdef void touch_range(void* data, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    cdef Py_ssize_t page
    for page in range(first, stop):
        (<char*>data)[page * PAGE_BYTES] = 0


cdef void touch_pages(char* zeros, Py_ssize_t size) noexcept nogil:
    """Fault in the pages of fresh zeros by writing to each.

    An addition reads before it writes, which would fault each page twice.
    """
    cdef Py_ssize_t pages = size // PAGE_BYTES
    # A chunk spans a few huge pages, so that two threads seldom wait for the same one.
    run_chunks(touch_range, zeros, pages, 2048, team_size(pages * 200.0, pages // 2048))
