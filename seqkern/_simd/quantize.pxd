# Scales a row of float32 to integers, packed two or four to a 32-bit word.
#
# Word j of n holds the numbers j, j + n, and so on, which needs no shuffle. Every step rounds the
# same way on every target, so all get the same integers.

from libc.math cimport INFINITY, NAN, sqrt
from libc.string cimport memcpy, memset

from seqkern._simd.integers cimport ints, low_field, store_ints
from seqkern._simd.table cimport INT8, INT16, Precision, Quantizing, words_for
from seqkern._simd.vector cimport LANES, at_least, largest, load, real, splat, total, vec

cdef enum:
    WIDEST = 16  # lanes; narrower targets sum in the same order by using several vectors

cdef struct Extent:
    real largest
    real squares


cdef inline Extent measure(const real* row, Py_ssize_t count, real factor) noexcept nogil:
    cdef vec squares[WIDEST]
    cdef vec tops[WIDEST]
    cdef vec x
    cdef Py_ssize_t block
    cdef int parts = WIDEST // LANES, j
    for j in range(parts):
        squares[j] = tops[j] = splat(0)
    for block in range((count + WIDEST - 1) // WIDEST):
        for j in range(parts):
            x = load(row + block * WIDEST + j * LANES) * splat(factor)
            squares[j], tops[j] = squares[j] + x * x, at_least(tops[j], at_least(x, -x))
    while parts > 1:
        parts //= 2
        for j in range(parts):
            squares[j] = squares[j] + squares[j + parts]
            tops[j] = at_least(tops[j], tops[j + parts])
    return Extent(largest(tops[0]), total(squares[0]))


cdef inline real quantize_row(
    Precision precision, Quantizing q, const real* row, real* words, real per_norm
) noexcept nogil:
    """Returns what one integer step is worth, or NaN for a row that is not finite."""
    cdef int fields = 4 if precision == INT8 else 2, bits = 32 // fields, field
    cdef Py_ssize_t count = words_for(precision, q.depth), block
    cdef Extent extent = measure(row, q.depth, 1)
    cdef real factor = 1, step, gain
    # Bring extreme rows to where their squares neither overflow nor vanish.
    if not 1e-12 < extent.largest < 1e12:
        factor = 2.0 ** 88 if extent.largest < 1 else 2.0 ** -88
        extent = measure(row, q.depth, factor)
    step = max(extent.largest, <real>q.least_extent * factor) * <real>(
        1 / 127.0 if precision == INT8 else 1 / 32766.0
    )
    if precision != INT8:
        step = max(step, <real>sqrt(extent.squares) * per_norm)
    gain = 1 / step if step > 0 else 0
    # Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    cdef vec rounder = splat(12582912 + q.zero_point), x
    cdef ints word
    for block in range((count + LANES - 1) // LANES):
        word = low_field(splat(0), 0, bits)
        for field in range(fields):
            x = load(row + field * count + block * LANES) * splat(factor)
            word |= low_field(x * splat(gain) + rounder, field * bits, bits)
        store_ints(words + block * LANES, word)
    return step / factor if extent.squares < INFINITY else NAN


cdef inline void quantize_as(Precision precision, Quantizing q) noexcept nogil:
    # Rounding adds at most sqrt(n) / 2 to a norm, so two rows' dot product stays under 2^31. The
    # thousandth covers the error of the norm itself.
    cdef real per_norm = 1.001 / (46340 - sqrt(q.depth) / 2)
    cdef Py_ssize_t size = q.depth * sizeof(real), i
    cdef bint whole = q.depth % WIDEST == 0 and words_for(precision, q.depth) % LANES == 0
    cdef const real* row = <const real*>q.spare
    if not whole:
        memset(q.spare + size, 0, 2 * WIDEST * sizeof(real))
    for i in range(q.rows):
        if whole:
            row = <const real*>(q.source + i * q.source_stride)
        else:
            memcpy(q.spare, q.source + i * q.source_stride, size)
        q.steps[i] = quantize_row(precision, q, row, <real*>(q.words + i * q.word_stride), per_norm)


cdef inline void quantize(Precision precision, const Quantizing* job) noexcept nogil:
    if precision == INT8:
        quantize_as(INT8, job[0])
    else:
        quantize_as(INT16, job[0])
