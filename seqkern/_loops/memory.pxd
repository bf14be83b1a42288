# Scratch memory: one allocation, cut into pieces that each begin on a cache line.

from libc.stdlib cimport malloc

cdef enum:
    CACHE_LINE = 64
    # A table no larger than this stays in a core's own caches, so prefetching only costs.
    NEAR_CACHE_BYTES = 256 * 1024

# How a loop ended. The boundary turns the failures into exceptions.
cdef enum Status:
    DONE
    OUT_OF_MEMORY
    INTERRUPTED

# Lay the pieces out twice: first with no memory, to learn the size, then again after allocate().
cdef struct Arena:
    void* allocation
    size_t position


cdef inline Py_ssize_t round_up(Py_ssize_t size, Py_ssize_t unit) noexcept nogil:
    return (size + unit - 1) // unit * unit


cdef inline char* reserve(Arena* arena, Py_ssize_t size) noexcept nogil:
    cdef char* piece = <char*>arena.position
    arena.position += round_up(size, CACHE_LINE)
    return piece


cdef inline bint allocate(Arena* arena) noexcept nogil:
    """Get memory for what was reserved, and rewind. The caller frees arena.allocation."""
    arena.allocation = malloc(arena.position + CACHE_LINE)
    arena.position = (<size_t>arena.allocation + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
    return arena.allocation != NULL
