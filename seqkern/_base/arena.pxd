# Scratch memory: one allocation, cut into pieces that each begin on a cache line.

from seqkern._base.platform cimport KEEPS_SCRATCH, prefer_huge_pages
from seqkern._base.spare_memory cimport return_block, take_block


cdef extern from "Python.h" nogil:
    # malloc and free, but counted by tracemalloc.
    void* PyMem_RawMalloc(size_t size)
    void PyMem_RawFree(void* memory)

cdef enum:
    CACHE_LINE = 64
    # NumPy's threshold too: from here on, most of an allocation lies in whole huge pages.
    HUGE_BYTES = 4 << 20

# An allocation, and the place of its next piece. Lay the pieces out twice: first with no memory, to
# learn the size, then again after allocate().
cdef struct Arena:
    void* allocation
    size_t position


cdef inline Py_ssize_t round_up(Py_ssize_t size, Py_ssize_t unit) noexcept nogil:
    return (size + unit - 1) // unit * unit


cdef inline char* reserve(Arena* arena, Py_ssize_t size) noexcept nogil:
    """Return the next piece. Before allocate(), this only counts its size."""
    cdef char* piece = <char*>arena.position
    arena.position += round_up(size, CACHE_LINE)
    return piece


cdef inline bint get_memory(Arena* arena, bint is_scratch) noexcept nogil:
    cdef size_t size = arena.position + CACHE_LINE
    arena.allocation = take_block(size, is_scratch) if KEEPS_SCRATCH else PyMem_RawMalloc(size)
    if arena.position >= HUGE_BYTES and arena.allocation:
        prefer_huge_pages(arena.allocation, arena.position)
    arena.position = (<size_t>arena.allocation + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
    return arena.allocation != NULL


cdef inline bint allocate(Arena* arena) noexcept nogil:
    """Get memory for what was reserved, and rewind. The caller must release() it."""
    return get_memory(arena, True)


cdef inline bint allocate_lasting(Arena* arena) noexcept nogil:
    """Like allocate(), for memory that outlives the call, and so must be no larger than asked."""
    return get_memory(arena, False)


cdef inline void release(Arena* arena) noexcept nogil:
    if KEEPS_SCRATCH:
        return_block(arena.allocation)
    else:
        PyMem_RawFree(arena.allocation)
