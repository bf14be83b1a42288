# Changes a few roundings of one output's weights, so that their errors cancel.
#
# A weight's error is the same in every row and at every step. Inputs of one sign, or a state that
# persists, would add those errors up. So among the positive weights, and again among the negative
# ones, some that lie near a half are rounded the other way until the errors sum to about zero.

from libc.math cimport copysignf, fabs, fabsf
from libc.stdint cimport int8_t, int16_t
from libc.string cimport memset

from seqkern._simd.table cimport INT8, Precision, words_for

cdef enum:
    SUMS = 8  # partial sums kept side by side, so that the compiler can use vectors

# One output's weights, packed as _simd/quantize.pxd says. Zeros pad its arrays of floats to a
# multiple of SUMS.
cdef struct Column:
    Precision precision
    Py_ssize_t depth
    char* words
    const float* weights
    float scale
    const float* importance  # of each weight's error, about 1
    float* errors  # out: each weight less its integer, in units of the scale
    double squared_error  # out: their sum of squares
    # out: the sums of the weights, of their absolute values and of their squares
    double total
    double sizes
    double squares


cdef inline int integer_at(const Column* c, Py_ssize_t word, int field) noexcept nogil:
    if c.precision == INT8:
        return (<const int8_t*>c.words)[4 * word + field]
    return (<const int16_t*>c.words)[2 * word + field]


cdef inline bint try_to_move(Column* c, Py_ssize_t k, int step) noexcept nogil:
    """Add `step` to integer k. False, with nothing changed, if a sum could then overflow."""
    cdef Py_ssize_t count = words_for(c.precision, c.depth), word = k % count
    cdef int field = <int>(k // count), moved = integer_at(c, word, field) + step
    cdef double squared_error = c.squared_error + 1 - 2 * step * c.errors[k]
    if c.precision == INT8:  # AVX2 adds the products of neighbouring bytes in 16 bits
        if abs(moved) > 127 or abs(moved + integer_at(c, word, field ^ 1)) > 128:
            return False
        (<int8_t*>c.words)[4 * word + field] = <int8_t>moved
    else:  # the int16 scale leaves room for rounding errors only up to this norm
        if 4 * squared_error > c.depth + 4:
            return False
        (<int16_t*>c.words)[2 * word + field] = <int16_t>moved
    c.errors[k], c.squared_error = c.errors[k] - step, squared_error
    return True


cdef inline Py_ssize_t scattering_stride(Py_ssize_t count) noexcept nogil:
    """Find a stride that visits all of `count` places, and spreads any few of its visits evenly."""
    cdef Py_ssize_t stride = <Py_ssize_t>(0.618034 * count), a, b
    while True:
        a, b = count, stride
        while b:
            a, b = b, a % b
        if a == 1:
            return stride
        stride += 1


cdef inline double cancel_among(
    Column* c, float sign, double total, Py_ssize_t first, Py_ssize_t stride
) noexcept nogil:
    """Cancel the error `total` by rounding some weights of that sign the other way.

    Those nearest a half go first. Returns the error that is left.
    """
    cdef int step = 1 if total > 0 else -1
    cdef Py_ssize_t k = first
    # Among random weights, twice as many as are needed lie within this distance of a half.
    cdef float reach = <float>(4 * fabs(total) / c.depth)
    while step * total > 0.5:
        for _ in range(c.depth):
            if step * c.errors[k] > max(<float>0.5 - reach, 0) and sign * c.weights[k] > 0:
                if step * total > 0.5 * c.importance[k] and try_to_move(c, k, step):
                    total -= step * c.importance[k]
                    if step * total <= 0.5:
                        break
            k += stride - c.depth if k + stride >= c.depth else stride
        if reach >= 0.5:
            break
        reach *= 2
    return total


cdef inline double sum_of(const float* sums) noexcept nogil:
    cdef double total = 0
    cdef int i
    for i in range(SUMS):
        total += sums[i]
    return total


cdef inline void cancel_errors(Column* c, Py_ssize_t seed, Py_ssize_t stride) noexcept nogil:
    """Measure a column and cancel its errors. Equal weights move in an order that `seed` sets."""
    # Adding 1.5 * 2^23 and taking it away rounds a float to a whole number, as quantize() does.
    cdef float gain = 1 / c.scale if c.scale > 0 else 0, rounder = 12582912
    cdef const float* weights = c.weights
    cdef const float* importance = c.importance
    cdef float* errors = c.errors
    cdef float sums[6][SUMS]
    cdef Py_ssize_t block, k
    cdef int i
    for k in range((c.depth + SUMS - 1) // SUMS * SUMS):
        errors[k] = weights[k] * gain - ((weights[k] * gain + rounder) - rounder)
    memset(sums, 0, sizeof(sums))
    for block in range((c.depth + SUMS - 1) // SUMS):
        for i in range(SUMS):
            k = block * SUMS + i
            sums[0][i] += weights[k]
            sums[1][i] += fabsf(weights[k])
            sums[2][i] += weights[k] * weights[k]
            sums[3][i] += errors[k] * errors[k]
            sums[4][i] += errors[k] * importance[k]
            sums[5][i] += errors[k] * copysignf(importance[k], weights[k])
    c.total, c.sizes, c.squares = sum_of(sums[0]), sum_of(sums[1]), sum_of(sums[2])
    c.squared_error = sum_of(sums[3])
    cdef double both = sum_of(sums[4]), positive = (both + sum_of(sums[5])) / 2
    k = seed * (seed + 1) // 2 % c.depth
    cancel_among(c, -1, both - positive + cancel_among(c, 1, positive, k, stride), k, stride)
