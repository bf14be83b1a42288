"""Checks index arrays, and turns them into row numbers."""

from libc.stdint cimport uint64_t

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
    int64_t suspects


cdef void check_part(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    cdef Check* job = <Check*>task
    cdef const char* start = <const char*>job.indices.data + first * (8 if job.indices.wide else 4)
    if job.kernels.rows.maybe_outside(start, job.indices.wide, stop - first, job.low, job.stop):
        shared_add(&job.suspects, 1)


cdef Py_ssize_t first_outside(
    const Kernels* kernels, Indices indices, Py_ssize_t count, int64_t low, int64_t stop
) noexcept nogil:
    """The position of the first index outside [low, stop), or -1."""
    cdef Check job = Check(kernels, indices, low, stop, 0)
    cdef Py_ssize_t i
    run_copy(check_part, &job, count, 2)  # reading an index takes as long as copying 2 bytes
    if job.suspects:
        for i in range(count):
            if not low <= index_at(indices, i) < stop:
                return i
    return -1


cdef inline void flatten(
    const integer* index, Selection s, Py_ssize_t depth, Py_ssize_t count, int64_t* rows
) noexcept nogil:
    cdef Py_ssize_t i, axis
    cdef int64_t row, value
    for i in range(count):
        row = 0
        for axis in range(depth):
            value = index[i * depth + axis]
            if s.negative:
                value += s.sizes[axis] & -<int64_t>(<uint64_t>value >> 63)
            row = row * s.sizes[axis] + value
        rows[i] = row


cdef inline void flatten_any_depth(
    const integer* index, Selection s, Py_ssize_t count, int64_t* rows
) noexcept nogil:
    if s.depth == 1:
        flatten(index, s, 1, count, rows)
    elif s.depth == 2:
        flatten(index, s, 2, count, rows)
    else:
        flatten(index, s, s.depth, count, rows)


cdef const int64_t* resolve(
    const Selection* selection, Py_ssize_t first, Py_ssize_t count, int64_t* buffer
) noexcept nogil:
    """Row numbers for `count` entries: the caller's own if they are that already, else `buffer`."""
    cdef Selection s = selection[0]
    if not s.indices.wide:
        flatten_any_depth(<const int32_t*>s.indices.data + first * s.depth, s, count, buffer)
    elif s.negative or s.depth != 1:
        flatten_any_depth(<const int64_t*>s.indices.data + first * s.depth, s, count, buffer)
    else:
        return <const int64_t*>s.indices.data + first
    return buffer


cdef Py_ssize_t first_unresolvable(
    const Kernels* kernels, const Selection* selection
) noexcept nogil:
    """The position of the first index outside [-size, size) for its axis, or -1."""
    cdef Selection s = selection[0]
    cdef Py_ssize_t i, axis
    if s.depth == 1:
        return first_outside(kernels, s.indices, s.count, -s.sizes[0], s.sizes[0])
    for i in range(s.count):
        for axis in range(s.depth):
            if not -s.sizes[axis] <= index_at(s.indices, i * s.depth + axis) < s.sizes[axis]:
                return i * s.depth + axis
    return -1
