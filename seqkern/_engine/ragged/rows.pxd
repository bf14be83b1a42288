from libc.stdint cimport int64_t
from libc.string cimport memcpy

from seqkern._base.parallel cimport ChunkTask

cdef enum:
    # Above this many bytes, the C library's wider moves repay the call.
    LONG_ROW = 256


cdef inline void copy_ends(
    char* target, const char* source, Py_ssize_t size, size_t part
) noexcept nogil:
    """Copy the first and the last `part` bytes of a row, which may overlap."""
    memcpy(target, source, part)
    memcpy(target + size - part, source + size - part, part)


cdef inline void copy_row(char* target, const char* source, Py_ssize_t size) noexcept nogil:
    """Copy like memcpy. A short row is inlined as moves of fixed size, which may overlap."""
    cdef Py_ssize_t done = 32
    if size > LONG_ROW:
        memcpy(target, source, size)
    elif size > 32:
        copy_ends(target, source, size, 32)
        while done < size - 32:
            memcpy(target + done, source + done, 32)
            done += 32
    elif size > 16:
        copy_ends(target, source, size, 16)
    elif size >= 8:
        copy_ends(target, source, size, 8)
    elif size >= 4:
        copy_ends(target, source, size, 4)
    elif size >= 2:
        copy_ends(target, source, size, 2)
    elif size == 1:
        target[0] = source[0]


# Each copies `count` rows of `size` bytes. Strides count bytes and may be zero or negative.
# Listed rows are prefetched if they are `cold`, that is, unlikely to be in a near cache.

cdef void copy_rows(
    char* target, Py_ssize_t target_stride, const char* source, Py_ssize_t source_stride,
    Py_ssize_t count, Py_ssize_t size,
) noexcept nogil

cdef void take_rows(
    char* target, Py_ssize_t target_stride, const char* source, Py_ssize_t source_stride,
    const int64_t* source_rows, Py_ssize_t count, Py_ssize_t size, bint cold,
) noexcept nogil

cdef void put_rows(
    char* target, Py_ssize_t target_stride, const int64_t* target_rows, const char* source,
    Py_ssize_t source_stride, Py_ssize_t count, Py_ssize_t size, bint cold,
) noexcept nogil

cdef void run_copy(ChunkTask task, void* job, Py_ssize_t count, Py_ssize_t size) noexcept nogil
