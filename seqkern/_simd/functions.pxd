# Functions of float32 vectors that ONNX models use, beside the activations.
#
# Each takes every number, infinities and NaN included. docs/numerics.md has their worst errors.

from libc.math cimport INFINITY, NAN

from seqkern._simd.activations cimport Pade, Reduced, pade, reduce, tanh
from seqkern._simd.integers cimport ints, load_ints, store_ints, to_real
from seqkern._simd.vector cimport at_least, at_most, fma, if_equal, if_less, splat, vec


cdef inline vec absolute(vec x) noexcept nogil:
    return if_less(x, splat(0), -x, x + splat(0))  # the sum turns -0 into 0


cdef inline vec maximum(vec a, vec b) noexcept nogil:
    """Return the larger, or NaN if either is NaN."""
    return if_equal(b, b, at_least(a, b), b)


cdef inline vec minimum(vec a, vec b) noexcept nogil:
    """Return the smaller, or NaN if either is NaN."""
    return if_equal(b, b, at_most(a, b), b)


cdef inline vec round_to_even(vec x) noexcept nogil:
    # From 2^23 up, every float32 is whole. So a sum of that size has rounded the fraction away.
    cdef vec whole = splat(8388608), shift = if_less(x, splat(0), -whole, whole)
    cdef vec rounded = if_less(absolute(x), whole, (x + shift) - shift, x)
    return if_equal(rounded, splat(0), x * splat(0), rounded)  # a zero keeps the sign of x


cdef inline vec round_down(vec x) noexcept nogil:
    cdef vec nearest = round_to_even(x)
    return if_less(x, nearest, nearest - splat(1), nearest)


cdef inline vec exponential(vec x) noexcept nogil:
    """Compute exp(x) as the square of exp(x / 2).

    That one's scale is a normal number even where the result is 0 or infinite.
    """
    cdef Reduced e = reduce(at_most(at_least(x * splat(0.5), splat(-55)), splat(45)), 1)
    cdef Pade p = pade(e.rest, 1)
    cdef vec root = e.scale * (fma(e.rest, p.odd, p.even) / fma(-e.rest, p.odd, p.even))
    return root * root


cdef inline vec logarithm(vec x) noexcept nogil:
    """Compute ln x as n ln 2 + 2 atanh((m - 1) / (m + 1)), where x = 2^n m and m is near 1."""
    # A subnormal number is first multiplied by 2^23, which gives it an exponent of its own.
    cdef vec least_normal = splat(1.1754943508222875e-38)
    cdef vec m = at_least(if_less(x, least_normal, x * splat(8388608), x), least_normal)
    cdef ints bits = load_ints(&m)
    cdef ints exponent = ((bits & 0x7FFFFFFF) - 0x3F3504F3) >> 23  # the bits of sqrt(1/2)
    store_ints(&m, (bits & 0x7FFFFFFF) - exponent * 0x800000)
    cdef vec n = to_real(exponent) - if_less(x, least_normal, splat(23), splat(0))
    cdef vec s = (m - splat(1)) / (m + splat(1)), series = splat(2.0 / 9)
    cdef int k
    for k in range(7, 0, -2):
        series = fma(s * s, series, splat(2.0 / k))
    cdef vec result = fma(n, splat(0.6931471805599453), s * series)
    result = if_less(x, splat(INFINITY), result, x)
    return if_equal(x, splat(0), splat(-INFINITY), if_less(x, splat(0), splat(NAN), result))


cdef inline vec error_function(vec x) noexcept nogil:
    """Compute erf(x) as tanh(x P(x^2)), with P fitted for a relative error of 1e-7.

    From 4 up the result is 1.
    """
    x = at_most(at_least(x, splat(-4)), splat(4))
    cdef vec square = x * x, p = splat(1.41893937e-07)
    p = fma(fma(p, square, splat(-5.66903292e-06)), square, splat(8.76399063e-05))
    p = fma(fma(p, square, splat(-0.000619789699)), square, splat(-0.000191826743))
    p = fma(fma(p, square, splat(0.102769055)), square, splat(1.12837927))
    return tanh(x * p)
