# Scales a row of float32 to integers, packed two or four to a 32-bit word.
#
# Word j of n holds the numbers j, j + n, and so on, which needs no shuffle. Every operation rounds
# the same way on every target, so all get the same integers.

from libc.math cimport INFINITY, sqrt

from seqkern._simd.integers cimport ints, low_field, store_ints
from seqkern._simd.table cimport INT8, INT16, Precision, Quantizing, words_for
from seqkern._simd.vector cimport VLEN, at_least, largest, load, load_first, real, splat, total, vec

cdef enum:
    WIDEST = 16  # numbers in a vector; narrower targets sum in the same order by using several

cdef struct Extent:
    real largest
    real squares


cdef inline vec scaled(
    const Quantizing* q, const real* row, Py_ssize_t at, bint whole
) noexcept nogil:
    """Zeros past the row's end, which a `whole` number of vectors never reaches."""
    cdef const real* factors = <const real*>q.factors + at
    if whole or at + VLEN <= q.depth:
        return load(row + at) * load(factors)
    return load_first(row + at, q.depth - at) * load(factors) if at < q.depth else splat(0)


cdef inline Extent measure(const Quantizing* q, const real* row, bint whole) noexcept nogil:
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


cdef inline void quantize_row(
    Precision precision, Quantizing q, Py_ssize_t i, real per_norm, bint whole
) noexcept nogil:
    cdef int fields = 4 if precision == INT8 else 2, bits = 32 // fields, field
    cdef Py_ssize_t count = words_for(precision, q.depth), block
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
            word |= low_field(x * gain + rounder, field * bits, bits)
        store_ints(<real*>(q.words + i * q.word_stride) + block * VLEN, word)
    # The squares of a smaller row vanish, and with them the guard against overflow.
    q.scales[i], q.squares[i] = scale, INFINITY if 0 < extent.largest < 1e-12 else extent.squares


cdef inline void quantize_as(Precision precision, Quantizing q) noexcept nogil:
    # Rounding adds at most sqrt(n) / 2 to a norm, so two rows' dot product stays under 2^31. The
    # thousandth covers the error of the norm itself.
    cdef real per_norm = 1.001 / (46340 - sqrt(q.depth) / 2)
    cdef Py_ssize_t i
    if q.depth % WIDEST == 0 and words_for(precision, q.depth) % VLEN == 0:
        for i in range(q.rows):
            quantize_row(precision, q, i, per_norm, True)
    else:
        for i in range(q.rows):
            quantize_row(precision, q, i, per_norm, False)


cdef inline void quantize(Precision precision, const Quantizing* job) noexcept nogil:
    if precision == INT8:
        quantize_as(INT8, job[0])
    else:
        quantize_as(INT16, job[0])
