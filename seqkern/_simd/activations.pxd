# Computes activations and their gradients. Sigmoid and tanh take one exponential and one division.
#
# docs/numerics.md has their worst errors. Sigmoid and tanh saturate to exactly 0, 1 or -1, keep
# their relative accuracy near 0, and keep NaN.

from libc.math cimport INFINITY

from seqkern._simd.cell_table cimport HARD_SIGMOID, RELU, SIGMOID, TANH, Activation
from seqkern._simd.vector cimport (
    REAL_BITS,
    at_least,
    at_most,
    by_type,
    fma,
    if_less,
    low_bits_as_exponent,
    splat,
    vec,
)

# exp(factor * x) = scale * exp(factor * rest), with |factor * rest| <= ln 2 / 2.
cdef struct Reduced:
    vec scale
    vec rest

# exp(factor * rest) = (even + rest * odd) / (even - rest * odd)
cdef struct Pade:
    vec even
    vec odd

# The range to which an activation's argument is clamped.
cdef struct Bounds:
    vec low
    vec high
    bint nan_is_high  # a NaN becomes `high`; otherwise it stays NaN

# An activation for the backward pass, with its results at the two ends of its argument's range.
cdef struct Curve:
    Activation kind
    bint clipped
    vec low
    vec high


cdef inline Reduced reduce(vec x, double factor) noexcept nogil:
    """Split exp(factor * x) into a power of two and a small rest.

    The factor must be +-1 or +-2, and the power at most one step past the normal numbers.
    """
    # Adding 1.5 * 2^mantissa rounds to an integer n; with the bias, the low bits make 2^n.
    cdef vec rounder = splat(by_type(12582912.0 + 127, 6755399441055744.0 + 1023))
    cdef vec shifted = fma(x, splat(factor * 1.4426950408889634), rounder)
    cdef vec n = shifted - rounder
    if REAL_BITS == 32:
        x = fma(n, splat(-0.6931471805599453 / factor), x)
    else:
        # ln 2 in two parts; the first has few enough bits that its product with n is exact.
        x = fma(n, splat(-0.693145751953125 / factor), x)
        x = fma(n, splat(-1.4286068203094173e-06 / factor), x)
    return Reduced(low_bits_as_exponent(shifted), x)


cdef inline Pade pade(vec rest, double factor) noexcept nogil:
    """Return the two parts of a Pade approximant of exp(factor * rest).

    It is the [3/3] one, within 6e-9, or for float64 the [6/6] one, within 2e-19.
    """
    cdef double f2 = factor * factor
    cdef vec square = rest * rest, even, odd
    if REAL_BITS == 32:
        even, odd = splat(f2 / 10), splat(factor * f2 / 120)
    else:
        even = fma(square, splat(f2 * f2 * f2 / 665280), splat(f2 * f2 / 792))
        even = fma(square, even, splat(f2 * 5 / 44))
        odd = fma(square, splat(factor * f2 * f2 / 15840), splat(factor * f2 / 66))
    return Pade(fma(square, even, splat(1)), fma(square, odd, splat(factor / 2)))


cdef inline Bounds argument_limit(Activation kind, double clip, bint nan_is_high) noexcept nogil:
    """Return the bounds of the caller's clip, narrowed to where the activation saturates."""
    cdef double low = -clip, high = clip
    if kind == SIGMOID:
        # At the low end the scale is infinite, so the result is exactly 0.
        low, high = max(low, by_type(-88.7, -709.7)), min(high, 40.0)
    elif kind == TANH:
        low, high = max(low, -20.0), min(high, 20.0)
    elif kind == RELU:
        low = 0
    elif kind == HARD_SIGMOID:
        low, high = max(low, -2.5), min(high, 2.5)
    return Bounds(splat(low), splat(high), nan_is_high)


cdef inline vec sigmoid(vec x) noexcept nogil:
    """Return 1 / (1 + exp(-x)), for an x within argument_limit()."""
    cdef Reduced e = reduce(x, -1)
    cdef Pade p = pade(e.rest, -1)
    cdef vec below = fma(-e.rest, p.odd, p.even)
    return below / fma(e.scale, fma(e.rest, p.odd, p.even), below)


cdef inline vec tanh(vec x) noexcept nogil:
    """Return (exp(2x) - 1) / (exp(2x) + 1), for an x within argument_limit().

    The terms are grouped so that nothing cancels near 0.
    """
    cdef Reduced e = reduce(x, 2)
    cdef Pade p = pade(e.rest, 2)
    cdef vec odd = e.rest * p.odd, less = e.scale - splat(1), more = e.scale + splat(1)
    return fma(less, p.even, more * odd) / fma(more, p.even, less * odd)


cdef inline vec activate(Activation kind, Bounds limit, vec x) noexcept nogil:
    """Clamp x to the bounds, and apply the activation. For RELU the clamp is all there is."""
    x = at_least(x, limit.low)
    x = if_less(x, limit.high, x, limit.high) if limit.nan_is_high else at_most(x, limit.high)
    if kind == SIGMOID:
        return sigmoid(x)
    if kind == TANH:
        return tanh(x)
    if kind == HARD_SIGMOID:  # 0.2 is stored a little too large, which would pass 0 at the limit
        return at_least(fma(x, splat(0.2), splat(0.5)), splat(0))
    return x


cdef inline Curve curve_of(Activation kind, double clip) noexcept nogil:
    cdef Bounds limit = argument_limit(kind, clip, False)
    return Curve(kind=kind, clipped=kind == RELU or kind == HARD_SIGMOID or clip != INFINITY,
                 low=activate(kind, limit, limit.low), high=activate(kind, limit, limit.high))


cdef inline vec through(Curve curve, vec result, vec gradient) noexcept nogil:
    """Return the gradient of an activation's argument, from its result and that one's gradient."""
    if curve.kind == SIGMOID:
        gradient = gradient * result * (splat(1) - result)
    elif curve.kind == TANH:
        gradient = gradient * fma(-result, result, splat(1))
    elif curve.kind == HARD_SIGMOID:
        gradient = gradient * splat(0.2)
    if curve.clipped:
        # The gradient is 0 at either end. It is multiplied, not replaced, so that NaN stays NaN.
        gradient = gradient * if_less(
            curve.low, result, if_less(result, curve.high, splat(1), splat(0)), splat(0)
        )
    return gradient
