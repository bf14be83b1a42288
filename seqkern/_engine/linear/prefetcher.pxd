# Prefetches listed rows between the tiles of products, so that waiting for memory overlaps the
# arithmetic. The hardware cannot follow dozens of sequences at once.

from libc.stdint cimport int64_t

from seqkern._base.arena cimport CACHE_LINE
from seqkern._base.platform cimport prefetch_far
from seqkern._simd.table cimport Prefetch

cdef enum:
    MOST_ARRAYS = 3
    # A smaller batch is probably in a cache already, and prefetching would cost a narrow layer 5%.
    CACHED_BYTES = 4 << 20

cdef struct RowArray:
    const char* data
    Py_ssize_t stride
    Py_ssize_t size  # bytes wanted of each row

# The same rows of up to MOST_ARRAYS arrays, and how many of them have been prefetched.
cdef struct Prefetcher:
    Prefetch prefetch  # first, so that prefetch_some() can cast its pointer
    const int64_t* rows  # or NULL for 0, 1, 2 and so on
    Py_ssize_t done
    Py_ssize_t rows_per_tile
    int count
    RowArray arrays[MOST_ARRAYS]


cdef inline void prefetch_some(Prefetch* prefetch) noexcept nogil:
    """Prefetch the next few rows of each array. A product calls this between its tiles."""
    cdef Prefetcher* f = <Prefetcher*>prefetch
    cdef Py_ssize_t count = min(f.rows_per_tile, prefetch.left), row
    cdef size_t start, line
    cdef RowArray array
    cdef int i
    for i in range(f.count):
        array = f.arrays[i]
        for row in range(f.done, f.done + count):
            start = <size_t>array.data + (f.rows[row] if f.rows else row) * array.stride
            line = start - start % CACHE_LINE
            while line < start + array.size:
                prefetch_far(<const char*>line)
                line += CACHE_LINE
    f.done += count
    prefetch.left -= count


cdef inline void begin_prefetch(
    Prefetcher* f, const int64_t* rows, Py_ssize_t count, Py_ssize_t tiles
) noexcept nogil:
    """Plan to prefetch these rows over about that many tiles. also_prefetch() adds the arrays."""
    f.prefetch = Prefetch(left=count, prefetch_some=prefetch_some)
    f.rows, f.done, f.rows_per_tile, f.count = rows, 0, 1 + count // max(1, tiles), 0


cdef inline void also_prefetch(
    Prefetcher* f, const char* data, Py_ssize_t stride, Py_ssize_t size
) noexcept nogil:
    """Add an array, of whose rows the first `size` bytes are wanted. NULL adds nothing.

    `data` may lie outside its array, since a prefetch reads nothing.
    """
    if data:
        f.arrays[f.count] = RowArray(data=data, stride=stride, size=size)
        f.count += 1
