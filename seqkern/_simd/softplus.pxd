# Computes softplus(u) = log(1 + exp(u)), to a few units in the last place at any u. In a tree, that
# is the cost of taking a branch.

from libc.math cimport INFINITY

from seqkern._simd.activations cimport Pade, Reduced, activate, argument_limit, pade, reduce
from seqkern._simd.cell_table cimport SIGMOID
from seqkern._simd.vector cimport (
    REAL_BITS,
    VLEN,
    at_least,
    by_type,
    fma,
    load,
    real,
    splat,
    store,
    vec,
)


cdef inline vec log1p_exp_minus_abs(vec u) noexcept nogil:
    """Compute log(1 + e), where e = exp(-|u|), as 2 atanh(s) with s = e / (2 + e) <= 1/3."""
    # At the bound the scale is exactly 0, as is the result.
    cdef Reduced e = reduce(at_least(-at_least(u, -u), splat(by_type(-88, -709))), 1)
    cdef Pade p = pade(e.rest, 1)
    cdef vec above = e.scale * fma(e.rest, p.odd, p.even)
    cdef vec s = above / fma(splat(2), fma(-e.rest, p.odd, p.even), above)
    # The floor changes no result, and keeps the square clear of the slow subnormals.
    cdef vec square = at_least(s, splat(1e-9))
    square = square * square
    # Each term of the series is under a ninth of the one before. Pairs shorten the chain.
    cdef int pairs = 4 if REAL_BITS == 32 else 8, k
    cdef vec series = splat(0), pair
    for k in range(pairs - 1, -1, -1):
        pair = fma(square, splat(2.0 / (4 * k + 3)), splat(2.0 / (4 * k + 1)))
        series = pair if k == pairs - 1 else fma(square * square, series, pair)
    return s * series


cdef inline void softplus(
    const char* arguments, Py_ssize_t count, char* values, char* mirrored, char* slopes
) noexcept nogil:
    """Write softplus(u) to `values`, softplus(-u) to `mirrored` and sigmoid(u) to `slopes`.

    The last two may be NULL. It reads and writes whole vectors, so the arrays need room past
    `count`. An output may be `arguments` itself.
    """
    cdef vec u, shared
    cdef Py_ssize_t block
    for block in range((count + VLEN - 1) // VLEN):
        u = load(<const real*>arguments + block * VLEN)
        shared = log1p_exp_minus_abs(u)
        store(<real*>values + block * VLEN, at_least(u, splat(0)) + shared)
        if mirrored:
            store(<real*>mirrored + block * VLEN, at_least(-u, splat(0)) + shared)
        if slopes:
            store(<real*>slopes + block * VLEN,
                  activate(SIGMOID, argument_limit(SIGMOID, INFINITY, False), u))
