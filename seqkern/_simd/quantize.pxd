# Scales a row of float32 to integers, packed two or four to a 32-bit word.
#
# Word j of n holds the numbers j, j + n, and so on, which needs no shuffle. Every operation rounds
# the same way on every target, so all get the same integers.

from libc.math cimport fabs, sqrt

from seqkern._simd.integers cimport ints, low_field, store_ints
from seqkern._simd.table cimport INT8, INT16, Precision, Quantizing, words_for
from seqkern._simd.vector cimport (
    VLEN,
    at_least,
    count_equal,
    if_equal,
    if_less,
    largest,
    load,
    load_first,
    real,
    splat,
    total,
    vec,
)

cdef enum:
    WIDEST = 16  # numbers in a vector; narrower targets sum in the same order by using several
    # Errors that lean may all lie on the part of the row that one output weighs most.
    LEANING_MARGIN = 2

# A row's largest absolute value, and its sum of squares.
cdef struct Extent:
    real largest
    real squares


cdef inline vec scaled(
    const Quantizing* q, const real* row, Py_ssize_t at, bint whole
) noexcept nogil:
    """Load one vector of a row, times its factors, with zeros past the row's end.

    `whole` promises that the vector lies within the row.
    """
    cdef const real* factors = <const real*>q.factors + at
    if whole or at + VLEN <= q.depth:
        return load(row + at) * load(factors)
    return load_first(row + at, q.depth - at) * load(factors) if at < q.depth else splat(0)


cdef inline Extent measure(const Quantizing* q, const real* row, bint whole) noexcept nogil:
    """Return the extent of a row times its factors, summed in the same order on every target."""
    cdef vec squares[WIDEST]
    cdef vec tops[WIDEST]
    cdef vec x
    cdef Py_ssize_t block
    cdef int parts = WIDEST // VLEN, j
    for j in range(parts):
        squares[j] = tops[j] = splat(0)
    for block in range((q.depth + WIDEST - 1) // WIDEST):
        for j in range(parts):
            x = scaled(q, row, block * WIDEST + j * VLEN, whole)
            squares[j], tops[j] = squares[j] + x * x, at_least(tops[j], at_least(x, -x))
    while parts > 1:
        parts //= 2
        for j in range(parts):
            squares[j] = squares[j] + squares[j + parts]
            tops[j] = at_least(tops[j], tops[j + parts])
    return Extent(largest=largest(tops[0]), squares=total(squares[0]))


cdef inline real ordered_total(vec* sums) noexcept nogil:
    """Add up WIDEST numbers, in the same order on every target."""
    cdef int parts = WIDEST // VLEN, j
    while parts > 1:
        parts //= 2
        for j in range(parts):
            sums[j] = sums[j] + sums[j + parts]
    return total(sums[0])


cdef inline real added_up_error(
    const Quantizing* q, const real* row, vec gain, bint whole
) noexcept nogil:
    """Estimate the cost of a row's rounding errors where they add up and do not cancel.

    The errors of equal numbers, or of tiny ones, all lean one way.
    """
    cdef vec errors[WIDEST]
    cdef vec outward[WIDEST]  # with the errors of negative numbers negated
    cdef vec patterned[WIDEST]  # each times the weights' pattern there
    cdef const real* pattern = <const real*>q.error.pattern
    cdef vec x, error, rounder = splat(12582912)
    cdef Py_ssize_t block
    cdef int j
    for j in range(WIDEST // VLEN):
        errors[j] = outward[j] = patterned[j] = splat(0)
    for block in range((q.depth + WIDEST - 1) // WIDEST):
        for j in range(WIDEST // VLEN):
            x = scaled(q, row, block * WIDEST + j * VLEN, whole) * gain
            error = x - ((x + rounder) - rounder)
            errors[j] = errors[j] + error
            outward[j] = if_less(x, splat(0), outward[j] - error, outward[j] + error)
            patterned[j] = patterned[j] + error * load(pattern + block * WIDEST + j * VLEN)
    cdef real error_sum = fabs(ordered_total(errors)), outward_sum = fabs(ordered_total(outward))
    cdef real leaning = max(error_sum, outward_sum) - q.error.chance_leaning
    return max(error_sum * q.error.per_error, <int>LEANING_MARGIN * leaning * q.error.per_leaning,
               <real>fabs(ordered_total(patterned)))


cdef inline Py_ssize_t count_lost(
    const Quantizing* q, const real* row, vec gain, bint whole
) noexcept nogil:
    """Count the numbers other than zero that round to zero."""
    cdef Py_ssize_t lost = 0, block
    cdef vec x, rounder = splat(12582912)
    for block in range((q.depth + VLEN - 1) // VLEN):
        x = scaled(q, row, block * VLEN, whole)
        lost += count_equal(if_equal(x, splat(0), splat(0), x * gain + rounder), rounder)
    return lost


cdef inline bint is_within(
    const Quantizing* q, const real* row, Extent extent, real scale, vec gain, Py_ssize_t zeros,
    bint whole,
) noexcept nogil:
    """True if a row keeps the error bound, and at most half of its numbers are lost to zero.

    `zeros` is an upper bound on those, which usually spares counting them.
    """
    # The squares of so small a row may underflow, and its norm is what guards against overflow.
    if 0 < extent.largest < 1e-12:
        return False
    if 2 * zeros > q.depth and 2 * count_lost(q, row, gain, whole) > q.depth:
        return False
    cdef real room = 1 - q.error.per_scale * scale * scale - q.error.per_squares * extent.squares
    # Most rows would fit even if every error were a half, with its weight's sign.
    cdef real added_up = <real>0.5 * q.depth * q.error.per_leaning * scale
    if room >= 0 and added_up * added_up > room:
        added_up = added_up_error(q, row, gain, whole) * scale
    return added_up * added_up <= room  # false for NaN too


cdef inline void quantize_row(
    Precision precision, Quantizing q, Py_ssize_t i, real per_norm, Py_ssize_t padding, bint whole
) noexcept nogil:
    """Round row i to packed integers, and record its scale and whether it keeps the bound.

    `padding` is how many zeros are read past the row's end.
    """
    cdef int fields = 4 if precision == INT8 else 2, bits = 32 // fields, field
    cdef Py_ssize_t count = words_for(precision, q.depth), zeros = -padding, block
    cdef const real* row = <const real*>(q.source + i * q.source_stride)
    cdef Extent extent = measure(&q, row, whole)
    cdef real scale = max(extent.largest, <real>q.least_extent) * <real>(
        1 / 127.0 if precision == INT8 else 1 / 32766.0
    )
    if precision != INT8:
        scale = max(scale, <real>sqrt(extent.squares) * per_norm)
    cdef vec gain = splat(1 / scale if scale > 0 else 0), x
    # Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    cdef vec rounder = splat(12582912 + q.zero_point)
    cdef ints word
    for block in range((count + VLEN - 1) // VLEN):
        word = low_field(splat(0), 0, bits)
        for field in range(fields):
            x = scaled(&q, row, field * count + block * VLEN, whole)
            x = x * gain + rounder
            word |= low_field(x, field * bits, bits)
            zeros += count_equal(x, rounder)
        store_ints(<real*>(q.words + i * q.word_stride) + block * VLEN, word)
    q.scales[i] = scale
    if q.error:
        q.is_within[i] = is_within(&q, row, extent, scale, gain, zeros, whole)


cdef inline void quantize_as(Precision precision, Quantizing q) noexcept nogil:
    # An int16 row's norm must stay under 46340, so that two rows' dot product stays under 2^31.
    # Rounding adds at most sqrt(depth) / 2 to it. The thousandth covers the norm's own error.
    cdef real per_norm = 1.001 / (46340 - sqrt(q.depth) / 2)
    cdef Py_ssize_t count = words_for(precision, q.depth), i
    cdef Py_ssize_t read = (count + VLEN - 1) // VLEN * VLEN, padding = 0
    for i in range(4 if precision == INT8 else 2):  # the zeros that fields read past a row's end
        padding += min(read, max(0, i * count + read - q.depth))
    if q.depth % WIDEST == 0 and count % VLEN == 0:
        for i in range(q.rows):
            quantize_row(precision, q, i, per_norm, 0, True)
    else:
        for i in range(q.rows):
            quantize_row(precision, q, i, per_norm, padding, False)


cdef inline void quantize(Precision precision, const Quantizing* job) noexcept nogil:
    if precision == INT8:
        quantize_as(INT8, job[0])
    else:
        quantize_as(INT16, job[0])
