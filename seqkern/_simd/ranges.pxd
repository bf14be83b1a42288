# Checks that indices are in range. That costs as much as a gather of scalars, so it is compiled for
# each target.

from libc.stdint cimport INT32_MAX, INT32_MIN, int64_t, uint32_t, uint64_t

ctypedef fused word:
    uint32_t
    uint64_t


cdef inline bint any_sign(const word* values, Py_ssize_t count, word low, word last) noexcept nogil:
    """True if `value - low` or `last - value` has its sign bit set for any value."""
    # Collecting sign bits vectorises even where 64-bit comparisons do not.
    cdef word signs = 0, more = 0
    cdef Py_ssize_t i, half = count // 2
    for i in range(count - half):
        signs |= (values[i] - low) | (last - values[i])
        more |= (values[half + i] - low) | (last - values[half + i])
    return (signs | more) >> (8 * sizeof(word) - 1)


cdef inline bint maybe_outside(
    const void* indices, bint wide, Py_ssize_t count, int64_t low, int64_t stop
) noexcept nogil:
    """False only if all indices are in [low, stop). They are int64 if `wide`, else int32."""
    if wide:
        return any_sign[uint64_t](<const uint64_t*>indices, count, low, stop - 1)
    return any_sign[uint32_t](
        <const uint32_t*>indices, count, max(low, INT32_MIN), min(stop - 1, INT32_MAX)
    )
