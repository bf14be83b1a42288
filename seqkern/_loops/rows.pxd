from libc.stdint cimport int64_t
from libc.string cimport memcpy

from seqkern._loops.memory cimport CACHE_LINE
from seqkern._loops.platform cimport prefetch
from seqkern._loops.threads cimport ChunkTask

cdef enum:
    # From here on the C library's wider moves repay the call.
    LONG_ROW = 256
    # By the end of this many bytes, the hardware has seen the pattern and takes over.
    LONGEST_PREFETCH = 1024


cdef inline void copy_ends(
    char* target, const char* source, Py_ssize_t size, size_t part
) noexcept nogil:
    memcpy(target, source, part)
    memcpy(target + size - part, source + size - part, part)


cdef inline void copy_row(char* target, const char* source, Py_ssize_t size) noexcept nogil:
    """memcpy, inlined for short rows as two moves that may overlap."""
    if size > 32:
        if size > LONG_ROW:
            memcpy(target, source, size)
        elif size > 128:
            copy_ends(target, source, size, 128)
        elif size > 64:
            copy_ends(target, source, size, 64)
        else:
            copy_ends(target, source, size, 32)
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


cdef inline void prefetch_row(const char* row, Py_ssize_t size) noexcept nogil:
    cdef const char* last = row + min(size, <Py_ssize_t>LONGEST_PREFETCH) - 1
    while row < last:
        prefetch(row)
        row += CACHE_LINE
    prefetch(last)


# Each copies `count` rows of `size` bytes. Strides count bytes and may be zero or negative.

cdef void copy_rows(
    char* target, Py_ssize_t target_stride, const char* source, Py_ssize_t source_stride,
    Py_ssize_t count, Py_ssize_t size,
) noexcept nogil

cdef void take_rows(
    char* target, Py_ssize_t target_stride, const char* source, Py_ssize_t source_stride,
    const int64_t* source_rows, Py_ssize_t count, Py_ssize_t size,
) noexcept nogil

cdef void put_rows(
    char* target, Py_ssize_t target_stride, const int64_t* target_rows, const char* source,
    Py_ssize_t source_stride, Py_ssize_t count, Py_ssize_t size,
) noexcept nogil

cdef void run_copy(ChunkTask task, void* job, Py_ssize_t count, Py_ssize_t size) noexcept nogil
