from libc.stdint cimport int32_t, int64_t

from seqkern._simd.table cimport Kernels

# The caller's int32 or int64 array, read in place.
cdef struct Indices:
    const void* data
    bint wide

# `count` checked rows of a table, each named by `depth` indices into axes of the given sizes.
cdef struct Selection:
    Indices indices
    Py_ssize_t count
    Py_ssize_t depth
    const Py_ssize_t* sizes
    Py_ssize_t rows  # the product of the sizes
    bint negative  # whether any index counts from the end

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
cdef Py_ssize_t first_unresolvable(
    const Kernels* kernels, const Selection* selection
) noexcept nogil
