"""Copies rows for the whole engine: strided, from listed rows, or to listed rows."""

from libc.stdint cimport uint32_t, uint64_t

from seqkern._base.parallel cimport run_chunks, team_size
from seqkern._base.platform cimport prefetch
from seqkern._base.prefetch cimport SCALAR_RUN, SCALARS_AHEAD, prefetch_row, rows_in_flight

# One core's pace at copying data that is not in its own caches.
cdef double BYTES_PER_NANOSECOND = 16
# Long enough that handing out a chunk is free, short enough to balance the threads.
cdef Py_ssize_t CHUNK_BYTES = 256 * 1024

# The source or the target of a copy.
cdef struct Side:
    char* data
    Py_ssize_t stride
    const int64_t* rows


cdef inline char* row_at(Side side, bint listed, Py_ssize_t i) noexcept nogil:
    return side.data + (side.rows[i] if listed else i) * side.stride


cdef inline void move(
    Side target, bint put, Side source, bint take, Py_ssize_t count, Py_ssize_t size, bint cold
) noexcept nogil:
    """Copy `count` rows. The target's are listed if `put`, and the source's if `take`."""
    cdef Py_ssize_t i, ahead, done = 0
    cdef Side listed = target if put else source
    if cold:
        ahead = min(count, rows_in_flight(size))
        done = count - ahead
        for i in range(ahead):
            prefetch_row(row_at(listed, True, i), size)
        for i in range(done):
            prefetch_row(row_at(listed, True, i + ahead), size)
            copy_row(row_at(target, put, i), row_at(source, take, i), size)
    for i in range(done, count):
        copy_row(row_at(target, put, i), row_at(source, take, i), size)


cdef inline void take_scalars(
    char* target, const char* source, const int64_t* rows, Py_ssize_t count, size_t size, bint cold
) noexcept nogil:
    """Set target[i] = source[rows[i]], for contiguous arrays of 4- or 8-byte items."""
    cdef Py_ssize_t done = 0, i
    while done + SCALAR_RUN + (SCALARS_AHEAD if cold else 0) <= count:
        for i in range(SCALAR_RUN):
            if cold:
                prefetch(source + rows[done + i + SCALARS_AHEAD] * size)
            memcpy(target + (done + i) * size, source + rows[done + i] * size, size)
        done += SCALAR_RUN
    for i in range(done, count):
        memcpy(target + i * size, source + rows[i] * size, size)


cdef inline void pack_scalars(
    char* target, const char* source, Py_ssize_t stride, Py_ssize_t count, size_t size
) noexcept nogil:
    """Copy strided 4- or 8-byte items to a contiguous target.

    They are stored four at a time, since a core can load more in a cycle than it can store.
    """
    cdef uint32_t narrow[4]
    cdef uint64_t wide[4]
    cdef char* held = <char*>narrow if size == 4 else <char*>wide
    cdef Py_ssize_t done = 0, i
    while done + 4 <= count:
        for i in range(4):
            memcpy(held + i * size, source + (done + i) * stride, size)
        memcpy(target + done * size, held, 4 * size)
        done += 4
    for i in range(done, count):
        memcpy(target + i * size, source + i * stride, size)


cdef inline void move_any_size(
    Side target, bint put, Side source, bint take, Py_ssize_t count, Py_ssize_t size, bint cold
) noexcept nogil:
    """Call move() with a constant size where it can, which removes copy_row()'s branches."""
    if size == 4:
        move(target, put, source, take, count, 4, False)
    elif size == 8:
        move(target, put, source, take, count, 8, False)
    elif size == 2:
        move(target, put, source, take, count, 2, False)
    elif size == 1:
        move(target, put, source, take, count, 1, False)
    elif size == 16:
        move(target, put, source, take, count, 16, cold)
    elif size == 32:
        move(target, put, source, take, count, 32, cold)
    elif size == 64:
        move(target, put, source, take, count, 64, cold)
    else:
        move(target, put, source, take, count, size, cold)


cdef void copy_rows(
    char* target, Py_ssize_t target_stride, const char* source, Py_ssize_t source_stride,
    Py_ssize_t count, Py_ssize_t size,
) noexcept nogil:
    if size == target_stride == 4:
        pack_scalars(target, source, source_stride, count, 4)
    elif size == target_stride == 8:
        pack_scalars(target, source, source_stride, count, 8)
    else:
        move_any_size(Side(target, target_stride, NULL), False,
                      Side(<char*>source, source_stride, NULL), False, count, size, False)


cdef void take_rows(
    char* target, Py_ssize_t target_stride, const char* source, Py_ssize_t source_stride,
    const int64_t* source_rows, Py_ssize_t count, Py_ssize_t size, bint cold,
) noexcept nogil:
    if size == target_stride == source_stride == 4:
        take_scalars(target, source, source_rows, count, 4, cold)
    elif size == target_stride == source_stride == 8:
        take_scalars(target, source, source_rows, count, 8, cold)
    else:
        move_any_size(Side(target, target_stride, NULL), False,
                      Side(<char*>source, source_stride, source_rows), True, count, size, cold)


cdef void put_rows(
    char* target, Py_ssize_t target_stride, const int64_t* target_rows, const char* source,
    Py_ssize_t source_stride, Py_ssize_t count, Py_ssize_t size, bint cold,
) noexcept nogil:
    move_any_size(Side(target, target_stride, target_rows), True,
                  Side(<char*>source, source_stride, NULL), False, count, size, cold)


cdef void run_copy(ChunkTask task, void* job, Py_ssize_t count, Py_ssize_t size) noexcept nogil:
    """Run a task that copies `count` items of about `size` bytes, on as many threads as pay."""
    if 0 < count * size < CHUNK_BYTES:
        task(job, 0, count, 0)
    elif size > 0:
        run_chunks(task, job, count, 1 + CHUNK_BYTES // size,
                   team_size(count * (size / BYTES_PER_NANOSECOND), count))
