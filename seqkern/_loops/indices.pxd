from libc.stdint cimport int32_t, int64_t

# The caller's int32 or int64 array, read in place.
cdef struct Indices:
    const void* data
    bint wide


cdef inline int64_t index_at(Indices indices, Py_ssize_t i) noexcept nogil:
    return (<const int64_t*>indices.data)[i] if indices.wide else (<const int32_t*>indices.data)[i]


cdef Py_ssize_t first_outside(
    Indices indices, Py_ssize_t count, int64_t low, int64_t stop
) noexcept nogil
