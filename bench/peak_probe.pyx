"""Runs nothing but multiply-adds, or nothing but reads, to measure the machine's peaks."""

from seqkern._simd.vector cimport VLEN, fma, load, real, splat, total, vec

cdef enum:
    # Enough to hide the latency, and few enough for GCC to unroll them into registers. It left 24
    # in memory, which halved the figure.
    SUMS = 14
    READS = 8  # at a time, so that no read waits for an addition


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


def read(const float[::1] ones, Py_ssize_t rounds):
    """Reads an array of ones from end to end, `rounds` times. Returns the bytes read."""
    cdef vec sums[READS]
    cdef Py_ssize_t block, blocks = ones.shape[0] // (READS * VLEN)
    cdef const real* first = <const real*> &ones[0]
    cdef int j
    with nogil:
        for j in range(READS):
            sums[j] = splat(0)
        for _ in range(rounds):
            for block in range(blocks):
                for j in range(READS):
                    sums[j] = sums[j] + load(first + (block * READS + j) * VLEN)
        for j in range(1, READS):
            sums[0] = sums[0] + sums[j]
    return 4.0 * rounds * blocks * READS * VLEN if total(sums[0]) > 0 else 0
