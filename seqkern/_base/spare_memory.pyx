"""Keeps a little scratch memory between calls, where the system's heap would not.

Windows gives freed pages back at once, and faulting them in again can double a small call's time.
So one spare block of each power of two is kept for the next call: under 8 MB in all. Those
blocks are hidden from tracemalloc, which would charge them to whichever call came first.
"""

from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc

from seqkern._base.platform cimport shared_read, shared_replace

cdef enum:
    # Blocks of 32 kB to 4 MB are kept. Smaller ones have few pages, and larger ones would sit idle.
    LEAST_BITS = 15
    MOST_BITS = 22
    # Each block begins with the log2 of its size, or with this.
    NOT_KEPT = 0

cdef int64_t[MOST_BITS + 1] spares  # addresses, by the log2 of their size


cdef int64_t* take_spare(int bits) noexcept nogil:
    """Take the spare block of 2**bits bytes, or allocate one."""
    cdef int64_t spare = shared_read(&spares[bits])
    if spare and shared_replace(&spares[bits], spare, 0):
        return <int64_t*>spare
    return <int64_t*>malloc(<size_t>1 << bits)


cdef void* take_block(size_t size, bint is_scratch) noexcept nogil:
    """Allocate memory for return_block() to free. NULL if there is none.

    Scratch, which is returned within the call, may get a spare of up to twice its size.
    """
    cdef size_t whole = size + sizeof(int64_t)
    cdef int bits = NOT_KEPT
    if is_scratch and <size_t>1 << (LEAST_BITS - 1) < whole <= <size_t>1 << MOST_BITS:
        bits = LEAST_BITS
        while <size_t>1 << bits < whole:
            bits += 1
    cdef int64_t* block = <int64_t*>PyMem_RawMalloc(whole) if bits == NOT_KEPT else take_spare(bits)
    if not block:
        return NULL
    block[0] = bits
    return block + 1


cdef void return_block(void* memory) noexcept nogil:
    """Keep a block if its size has no spare yet, and otherwise free it. NULL is ignored."""
    if not memory:
        return
    cdef int64_t* block = <int64_t*>memory - 1
    if block[0] == NOT_KEPT:
        PyMem_RawFree(block)
    elif not shared_replace(&spares[block[0]], 0, <int64_t>block):
        free(block)
