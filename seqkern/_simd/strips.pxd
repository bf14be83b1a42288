# A strip is the few vectors that a plan's step keeps in registers at once.
#
# It lies along one stream's vectors, or across the same vector of several streams. No number
# depends on another vector, so that choice changes no result. A last strip overlaps the one before
# it, which is safe, as no step writes what it reads.

from libc.stdint cimport int32_t

from seqkern._simd.plan_table cimport Group
from seqkern._simd.vector cimport STRIP_VECTORS, real

# Where a strip lies. `width` and `across` reach the kernels as constants, which unrolls loops.
cdef struct Strip:
    int width  # in vectors
    bint across  # streams, and not along one
    real* memory  # of its first stream
    Py_ssize_t stride
    const real* stored


cdef inline Strip strip_along(Group g, Py_ssize_t stream, int width) noexcept nogil:
    return Strip(width=width, across=False, memory=<real*>(g.memory + stream * g.stride),
                 stride=g.stride, stored=<const real*>g.stored)


cdef inline Py_ssize_t strips_over(Py_ssize_t count) noexcept nogil:
    """Return how many strips to lay over `count` vectors or streams.

    A strip costs about as much as three single vectors, so a remainder of three or more gets one.
    """
    if count < STRIP_VECTORS:
        return 0
    return count // STRIP_VECTORS + (count % STRIP_VECTORS >= 3)


cdef inline Py_ssize_t first_of_strip(Py_ssize_t strip, Py_ssize_t count) noexcept nogil:
    """Return the vector or stream at which a strip begins. The last may overlap its neighbour."""
    return min(strip * STRIP_VECTORS, count - STRIP_VECTORS)


cdef inline Strip strip_across(Group g, Py_ssize_t strip) noexcept nogil:
    cdef Strip s = strip_along(g, first_of_strip(strip, g.streams), STRIP_VECTORS)
    s.across = True
    return s


cdef inline real* place(Strip s, const int32_t* addresses, int i) noexcept nogil:
    """Return where vector i of the strip lies, given the addresses from its first vector on."""
    return s.memory + addresses[0] + i * s.stride if s.across else s.memory + addresses[i]
