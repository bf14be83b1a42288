"""Checks index arrays, and turns them into row numbers."""

from libc.stdint cimport INT32_MAX, INT32_MIN, uint32_t, uint64_t

ctypedef fused word:
    uint32_t
    uint64_t

ctypedef fused integer:
    int32_t
    int64_t


cdef inline bint any_outside(
    const word* values, Py_ssize_t count, word low, word last
) noexcept nogil:
    # Collecting sign bits vectorises even where 64-bit comparisons do not.
    cdef word signs = 0
    cdef Py_ssize_t i
    for i in range(count):
        signs |= (values[i] - low) | (last - values[i])
    return signs >> (8 * sizeof(word) - 1)


cdef Py_ssize_t first_outside(
    Indices indices, Py_ssize_t count, int64_t low, int64_t stop
) noexcept nogil:
    """The position of the first index outside [low, stop), or -1."""
    cdef Py_ssize_t i
    cdef bint suspect
    if indices.wide:
        suspect = any_outside[uint64_t](<const uint64_t*>indices.data, count, low, stop - 1)
    else:
        suspect = any_outside[uint32_t](<const uint32_t*>indices.data, count,
                                        max(low, INT32_MIN), min(stop - 1, INT32_MAX))
    if suspect:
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


cdef Py_ssize_t first_unresolvable(const Selection* selection) noexcept nogil:
    """The position of the first index outside [-size, size) for its axis, or -1."""
    cdef Selection s = selection[0]
    cdef Py_ssize_t i, axis
    if s.depth == 1:
        return first_outside(s.indices, s.count, -s.sizes[0], s.sizes[0])
    for i in range(s.count):
        for axis in range(s.depth):
            if not -s.sizes[axis] <= index_at(s.indices, i * s.depth + axis) < s.sizes[axis]:
                return i * s.depth + axis
    return -1
