# Prefetches rows that an index lists, since the hardware cannot predict them.

from seqkern._base.arena cimport CACHE_LINE
from seqkern._base.platform cimport prefetch

cdef enum:
    # A table no larger than this stays in a core's own caches, so prefetching only costs.
    NEAR_CACHE_BYTES = 256 * 1024
    # By the end of this many bytes, the hardware has seen the pattern and takes over.
    LONGEST_PREFETCH = 2048
    # Scalars moved per turn of a loop, whose own cost would otherwise equal theirs.
    SCALAR_RUN = 8
    # Scalars to prefetch ahead: at a few cycles each, about the latency of the last cache.
    SCALARS_AHEAD = 48


cdef inline void prefetch_row(const char* row, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t done = 0
    size = min(size, <Py_ssize_t>LONGEST_PREFETCH)
    while done < size:
        prefetch(row + done)
        done += CACHE_LINE
    prefetch(row + size - 1)


cdef inline Py_ssize_t rows_in_flight(Py_ssize_t size) noexcept nogil:
    """Return how many rows of `size` bytes to prefetch ahead.

    They hold about as many cache lines as one core can wait for at once.
    """
    return 2 + 24 * CACHE_LINE // max(size, <Py_ssize_t>CACHE_LINE)
