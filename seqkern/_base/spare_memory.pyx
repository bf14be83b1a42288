"""Keeps a little scratch memory between calls, where the system's heap would not.

Windows gives freed pages back at once, and faulting them in again can double a small call's time.
So one spare block of each power of two is kept for the next call: under 8 MB in all.
"""

from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from libc.stdint cimport int64_t

from seqkern._base.platform cimport shared_read, shared_replace

cdef enum:
    # The heap itself keeps blocks under 32 kB. Past 4 MB, idle ones would take too much memory.
    LEAST_BITS = 15
    MOST_BITS = 22
    # Each block begins with the log2 of its size, or with this.
    NOT_KEPT = 0

cdef int64_t[MOST_BITS + 1] spares  # addresses, by the log2 of their size


cdef void* take_block(size_t size, bint is_scratch) noexcept nogil:
    """Allocate memory, aligned to 8 bytes, for return_block() to free. NULL if there is none."""
    cdef size_t whole = size + sizeof(int64_t)
    cdef int64_t bits = NOT_KEPT, spare = 0
    if is_scratch and <size_t>1 << (LEAST_BITS - 1) < whole <= <size_t>1 << MOST_BITS:
        bits = LEAST_BITS
        while <size_t>1 << bits < whole:
            bits += 1
        whole, spare = <size_t>1 << bits, shared_read(&spares[bits])
    cdef bint is_ours = spare and shared_replace(&spares[bits], spare, 0)
    cdef int64_t* block = <int64_t*>spare if is_ours else <int64_t*>PyMem_RawMalloc(whole)
    if not block:
        return NULL
    block[0] = bits
    return block + 1


cdef void return_block(void* memory) noexcept nogil:
    """Keep a block if its size has no spare yet, and otherwise free it. NULL is ignored."""
    if not memory:
        return
    cdef int64_t* block = <int64_t*>memory - 1
    if block[0] == NOT_KEPT or not shared_replace(&spares[block[0]], 0, <int64_t>block):
        PyMem_RawFree(block)
