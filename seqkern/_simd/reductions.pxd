# Pieces of sums, maxima and softmaxes that several kernels share.

from seqkern._simd.activations cimport Pade, Reduced, pade, reduce
from seqkern._simd.vector cimport (
    VLEN,
    at_least,
    by_type,
    fma,
    if_equal,
    if_less,
    load_first,
    positions,
    real,
    splat,
    swap_elements,
    vec,
)


cdef inline int elements_for(Py_ssize_t numbers) noexcept nogil:
    """Return how many of the remaining numbers the next vector takes."""
    return min(numbers, <Py_ssize_t>VLEN)


cdef inline Py_ssize_t column_of(Py_ssize_t j, Py_ssize_t vectors, Py_ssize_t width) noexcept nogil:
    """Return the column at which a row's vector j begins.

    The last vector ends with the row, and may overlap the one before. That is quicker than a mask.
    """
    return j * VLEN if j < vectors - 1 else width - VLEN


cdef inline Py_ssize_t next_span(Py_ssize_t columns, Py_ssize_t most_vectors) noexcept nogil:
    """Return how many of the remaining columns to take, leaving at least a vector or nothing."""
    return columns if columns <= most_vectors * VLEN else (most_vectors - 1) * VLEN


cdef inline vec load_padded(const real* source, int count, real padding) noexcept nogil:
    """Load `count` numbers, and fill the other elements with `padding`."""
    return if_less(positions(), splat(count), load_first(source, count), splat(padding))


cdef inline vec combine(bint maximum, vec a, vec b) noexcept nogil:
    """Return the sum, or the maximum with a NaN from either side kept."""
    return if_equal(b, b, at_least(a, b), b) if maximum else a + b


cdef inline bint rows_share_vectors(Py_ssize_t width) noexcept nogil:
    """True if a vector holds several whole rows, so that each element stays in one column."""
    return width < VLEN and width & (width - 1) == 0


cdef inline vec fold_at(bint maximum, vec v, int distance, Py_ssize_t width) noexcept nogil:
    """Combine the elements that lie `distance` apart, if they are of the same column."""
    return combine(maximum, v, swap_elements(v, distance)) if distance >= width else v


cdef inline vec fold_rows(bint maximum, vec v, Py_ssize_t width) noexcept nogil:
    """Combine the rows that share a vector. Each element gets its column's result."""
    v = fold_at(maximum, fold_at(maximum, v, VLEN // 2, width), VLEN // 4, width)
    return fold_at(maximum, fold_at(maximum, v, VLEN // 8, width), VLEN // 16, width)


cdef inline vec exp_nonpositive(vec x) noexcept nogil:
    """Return exp(x) for x <= 0. It is exactly 0 below the normal numbers, and keeps NaN."""
    cdef Reduced e = reduce(at_least(x, splat(by_type(-88, -709))), 1)
    cdef Pade p = pade(e.rest, 1)
    return e.scale * (fma(e.rest, p.odd, p.even) / fma(-e.rest, p.odd, p.even))
