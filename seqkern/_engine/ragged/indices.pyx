"""Checks index arrays, and turns them into row numbers."""

from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from seqkern._base.platform cimport shared_add
from seqkern._engine.ragged.rows cimport run_copy

ctypedef fused integer:
    int32_t
    int64_t

cdef struct Check:
    const Kernels* kernels
    Indices indices
    int64_t low
    int64_t stop
    int64_t suspects  # parts that may hold an index outside [low, stop)


cdef void check_part(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    cdef Check* job = <Check*>task
    cdef const char* start = <const char*>job.indices.data + first * (8 if job.indices.wide else 4)
    if job.kernels.rows.maybe_outside(start, job.indices.wide, stop - first, job.low, job.stop):
        shared_add(&job.suspects, 1)


cdef Py_ssize_t first_outside(
    const Kernels* kernels, Indices indices, Py_ssize_t count, int64_t low, int64_t stop
) noexcept nogil:
    """Return the position of the first index outside [low, stop), or -1."""
    cdef Check job = Check(kernels=kernels, indices=indices, low=low, stop=stop, suspects=0)
    cdef Py_ssize_t i
    run_copy(check_part, &job, count, 2)  # reading an index takes as long as copying 2 bytes
    if job.suspects:
        for i in range(count):
            if not low <= index_at(indices, i) < stop:
                return i
    return -1


cdef inline int64_t from_start(int64_t index, int64_t size) noexcept nogil:
    """Add `size` to a negative index, which counts from the end. It takes no branch."""
    return index + (size & -<int64_t>(<uint64_t>index >> 63))


cdef inline void flatten(
    const integer* index, const Py_ssize_t* sizes, Py_ssize_t depth, Py_ssize_t count, int64_t* rows
) noexcept nogil:
    """Turn each `depth` indices into a row number, which is negative if any is out of range."""
    cdef Py_ssize_t i, axis
    cdef uint64_t row, value, outside
    for i in range(count):
        row = outside = 0
        for axis in range(depth):
            value = from_start(index[i * depth + axis], sizes[axis])
            outside |= value | sizes[axis] - 1 - value  # the sign bit of either
            row = row * sizes[axis] + value
        rows[i] = row | outside & 1ULL << 63


cdef inline bint in_range(const Selection* s, const int64_t* rows, Py_ssize_t count) noexcept nogil:
    return not s.kernels.rows.maybe_outside(rows, True, count, 0, s.rows)


cdef inline bint copy_checked(
    const integer* index, const Selection* s, Py_ssize_t count, int64_t* rows
) noexcept nogil:
    """Turn `count` entries into row numbers in `rows`. False if any index is out of range.

    The check reads the copy, which nothing else can change.
    """
    cdef Py_ssize_t sizes[3]
    cdef Py_ssize_t i, size = s.rows
    if s.depth == 1:
        if integer is int64_t:
            memcpy(rows, index, count * sizeof(int64_t))
        else:
            for i in range(count):
                rows[i] = index[i]
        if in_range(s, rows, count):
            return True
        for i in range(count):
            rows[i] = from_start(rows[i], size)
    elif s.depth == 2:  # constant depths unroll, with the sizes in registers
        sizes[0], sizes[1] = s.sizes[0], s.sizes[1]
        flatten(index, sizes, 2, count, rows)
    elif s.depth == 3:
        sizes[0], sizes[1], sizes[2] = s.sizes[0], s.sizes[1], s.sizes[2]
        flatten(index, sizes, 3, count, rows)
    else:
        flatten(index, s.sizes, s.depth, count, rows)
    return in_range(s, rows, count)


cdef const int64_t* resolve(
    const Selection* selection, Py_ssize_t first, Py_ssize_t count, int64_t* buffer
) noexcept nogil:
    """Return the row numbers of `count` entries, or NULL if an index is out of range.

    They lie in `buffer`, unless the selection is private and so holds them already.
    """
    cdef const void* data = selection.indices.data
    cdef Py_ssize_t start = first * selection.depth
    cdef bint valid
    if not selection.failures:
        return <const int64_t*>data + first
    if selection.indices.wide:
        valid = copy_checked(<const int64_t*>data + start, selection, count, buffer)
    else:
        valid = copy_checked(<const int32_t*>data + start, selection, count, buffer)
    if valid:
        return buffer
    shared_add(selection.failures, 1)
    return NULL


cdef struct Resolution:
    const Selection* selection
    int64_t* rows


cdef void resolve_part(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    cdef Resolution* job = <Resolution*>task
    cdef Py_ssize_t count
    cdef const int64_t* rows
    while first < stop:
        count = min(<Py_ssize_t>ROW_BUFFER, stop - first)
        rows = resolve(job.selection, first, count, job.rows + first)
        if rows and rows != job.rows + first:
            memcpy(job.rows + first, rows, count * sizeof(int64_t))
        first += count


cdef void resolve_all(const Selection* selection, int64_t* rows) noexcept nogil:
    """Write every entry's row number to `rows`. A bad index is counted in `failures`."""
    cdef Resolution job = Resolution(selection=selection, rows=rows)
    run_copy(resolve_part, &job, selection.count, sizeof(int64_t))


cdef Py_ssize_t first_unresolvable(const Selection* selection) noexcept nogil:
    """Return the position of the first index outside [-size, size) for its axis, or -1."""
    cdef Py_ssize_t i, size
    for i in range(selection.count * selection.depth):
        size = selection.sizes[i % selection.depth]
        if not -size <= index_at(selection.indices, i) < size:
            return i
    return -1
