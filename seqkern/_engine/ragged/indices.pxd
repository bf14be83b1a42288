from libc.stdint cimport int32_t, int64_t

from seqkern._simd.table cimport Kernels

# The caller's int32 or int64 array, read in place.
cdef struct Indices:
    const void* data
    bint wide  # int64

# `count` rows of a table, each named by `depth` indices into axes of the given sizes.
cdef struct Selection:
    Indices indices
    Py_ssize_t count
    Py_ssize_t depth
    const Py_ssize_t* sizes
    Py_ssize_t rows  # the product of the sizes
    # NULL if the indices are private int64 row numbers that are in range. Otherwise they are the
    # caller's, which another thread may refill. So resolve() checks each as it copies it, and
    # counts its failures here.
    int64_t* failures
    const Kernels* kernels  # for that check

cdef enum:
    # Rows resolved at a time: the buffer stays in the first cache, yet prefetching gets going.
    ROW_BUFFER = 1024


cdef inline int64_t index_at(Indices indices, Py_ssize_t i) noexcept nogil:
    return (<const int64_t*>indices.data)[i] if indices.wide else (<const int32_t*>indices.data)[i]


cdef Py_ssize_t first_outside(
    const Kernels* kernels, Indices indices, Py_ssize_t count, int64_t low, int64_t stop
) noexcept nogil
cdef const int64_t* resolve(
    const Selection* selection, Py_ssize_t first, Py_ssize_t count, int64_t* buffer
) noexcept nogil
cdef void resolve_all(const Selection* selection, int64_t* rows) noexcept nogil
cdef Py_ssize_t first_unresolvable(const Selection* selection) noexcept nogil


cdef inline int64_t row_at(const Selection* selection, Py_ssize_t entry) noexcept nogil:
    """Return one entry's row, or 0 if its index is out of range. It is meant for sampling."""
    cdef int64_t buffer
    cdef const int64_t* row = resolve(selection, entry, 1, &buffer)
    return row[0] if row else 0
