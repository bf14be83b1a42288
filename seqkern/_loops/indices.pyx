"""Range checks on index arrays."""

from libc.stdint cimport INT32_MAX, INT32_MIN, uint32_t, uint64_t

ctypedef fused word:
    uint32_t
    uint64_t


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
