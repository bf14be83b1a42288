# Fetches listed rows into the cache between the tiles of products, so that waiting for memory
# overlaps the arithmetic. The hardware cannot follow dozens of sequences at once.

from libc.stdint cimport int64_t

from seqkern._base.arena cimport CACHE_LINE
from seqkern._base.platform cimport prefetch_far
from seqkern._simd.table cimport Prefetch

cdef enum:
    MOST_ARRAYS = 3
    # A smaller batch is probably in a cache already, and fetching would cost a narrow layer 5%.
    CACHED_BYTES = 4 << 20

cdef struct RowArray:
    const char* data
    Py_ssize_t stride
    Py_ssize_t size  # bytes wanted of each row

cdef struct Prefetcher:
    Prefetch prefetch
    const int64_t* rows  # or NULL for 0, 1, 2 and so on
    Py_ssize_t done
    Py_ssize_t rows_per_tile
    int count
    RowArray arrays[MOST_ARRAYS]


cdef inline void prefetch_some(Prefetch* prefetch) noexcept nogil:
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
    """Spread these rows over about that many tiles. Then add the arrays."""
    f.prefetch = Prefetch(left=count, prefetch_some=prefetch_some)
    f.rows, f.done, f.rows_per_tile, f.count = rows, 0, 1 + count // max(1, tiles), 0


cdef inline void also_prefetch(
    Prefetcher* f, const char* data, Py_ssize_t stride, Py_ssize_t size
) noexcept nogil:
    """`data` may be NULL, or lie outside its array: nothing is read."""
    if data:
        f.arrays[f.count] = RowArray(data=data, stride=stride, size=size)
        f.count += 1
