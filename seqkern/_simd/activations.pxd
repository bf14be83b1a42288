# Activations, all from one exponential and one division each.
#
# Worst absolute errors in float32, over every input: see docs/numerics.md. Both saturate to
# exactly 0, 1 or -1, keep their relative accuracy near 0, and keep NaN.

from seqkern._simd.table cimport RELU, SIGMOID, TANH, Activation
from seqkern._simd.vector cimport (
    REAL_BITS,
    at_least,
    at_most,
    by_type,
    fma,
    low_bits_as_exponent,
    splat,
    vec,
)

# exp(x) = scale * (even + rest * odd) / (even - rest * odd)
cdef struct Exponential:
    vec scale
    vec rest
    vec even
    vec odd


cdef inline Exponential exponential(vec x, double factor) noexcept nogil:
    """exp(factor * x) in parts, for a factor of +-1 or +-2 and an x within argument_limit().

    With factor * x = n ln 2 + r, scale is 2^n and the quotient is Pade's for exp(r): [3/3] is
    within 6e-9 for |r| <= ln 2 / 2, and [6/6] within 2e-19. `rest` is r / factor.
    """
    cdef Exponential e
    cdef double f2 = factor * factor
    # Adding 1.5 * 2^mantissa rounds to an integer; with the bias, the low bits are 2^n's exponent.
    cdef vec rounder = splat(by_type(12582912.0 + 127, 6755399441055744.0 + 1023))
    cdef vec shifted = fma(x, splat(factor * 1.4426950408889634), rounder)
    cdef vec n = shifted - rounder
    cdef vec square
    e.scale = low_bits_as_exponent(shifted)
    if REAL_BITS == 32:
        e.rest = fma(n, splat(-0.6931471805599453 / factor), x)
        square = e.rest * e.rest
        e.even = fma(square, splat(f2 / 10), splat(1))
        e.odd = fma(square, splat(factor * f2 / 120), splat(factor / 2))
    else:
        # ln 2 in two parts; the first has few enough bits that its product with n is exact.
        e.rest = fma(n, splat(-0.693145751953125 / factor), x)
        e.rest = fma(n, splat(-1.4286068203094173e-06 / factor), e.rest)
        square = e.rest * e.rest
        e.even = fma(square, splat(f2 * f2 * f2 / 665280), splat(f2 * f2 / 792))
        e.even = fma(square, fma(square, e.even, splat(f2 * 5 / 44)), splat(1))
        e.odd = fma(square, splat(factor * f2 * f2 / 15840), splat(factor * f2 / 66))
        e.odd = fma(square, e.odd, splat(factor / 2))
    return e


cdef inline vec sigmoid(vec x) noexcept nogil:
    cdef Exponential e = exponential(x, -1)
    cdef vec below = fma(-e.rest, e.odd, e.even)
    return below / fma(e.scale, fma(e.rest, e.odd, e.even), below)


cdef inline vec tanh(vec x) noexcept nogil:
    # (exp(2x) - 1) / (exp(2x) + 1), grouped so that nothing cancels near 0.
    cdef Exponential e = exponential(x, 2)
    cdef vec odd = e.rest * e.odd
    cdef vec less = e.scale - splat(1)
    cdef vec more = e.scale + splat(1)
    return fma(less, e.even, more * odd) / fma(more, e.even, less * odd)


cdef struct Bounds:
    vec low
    vec high


cdef inline Bounds argument_limit(Activation kind, double clip) noexcept nogil:
    """The caller's clip, narrowed to where the activation has saturated."""
    cdef double low = -clip, high = clip
    if kind == SIGMOID:
        # At the low end 2^n is infinite, so the result is exactly 0.
        low, high = max(low, by_type(-88.7, -709.7)), min(high, 40.0)
    elif kind == TANH:
        low, high = max(low, -20.0), min(high, 20.0)
    elif kind == RELU:
        low = 0
    return Bounds(splat(low), splat(high))


cdef inline vec activate(Activation kind, Bounds limit, vec x) noexcept nogil:
    x = at_most(at_least(x, limit.low), limit.high)
    if kind == SIGMOID:
        return sigmoid(x)
    if kind == TANH:
        return tanh(x)
    return x
