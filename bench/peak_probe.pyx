"""Runs nothing but multiply-adds, to measure the machine's peak."""

from seqkern._simd.vector cimport VLEN, fma, splat, total, vec

cdef enum:
    # Enough to hide the latency, and few enough for GCC to unroll them into registers. It left 24
    # in memory, which halved the figure.
    SUMS = 14


def spin(Py_ssize_t rounds):
    """Returns the FLOP done."""
    cdef vec sums[SUMS]
    cdef vec decay = splat(1 - 1 / (2.0 + rounds))
    cdef int j
    with nogil:
        for j in range(SUMS):
            sums[j] = splat(j + 2)
        for _ in range(rounds):
            for j in range(SUMS):
                sums[j] = fma(sums[j], decay, decay)
        for j in range(1, SUMS):
            sums[0] = sums[0] + sums[j]
    return 2.0 * rounds * SUMS * VLEN if total(sums[0]) > 0 else 0
