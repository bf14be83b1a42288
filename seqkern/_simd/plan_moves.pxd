# Runs the steps of a frame plan that only move numbers.

from libc.stdint cimport int32_t

from seqkern._simd.packing cimport transpose as transpose_square
from seqkern._simd.plan_table cimport Gather, Group, Pick, Run, Transpose
from seqkern._simd.strips cimport Strip, place, strip_across, strip_along, strips_over
from seqkern._simd.vector cimport (
    REAL_BITS,
    STRIP_VECTORS,
    VLEN,
    fma,
    if_equal,
    load,
    load_first,
    pick,
    real,
    splat,
    store,
    store_first,
    total,
    vec,
)


cdef inline void gather_strip(Strip s, const Gather* step) noexcept nogil:
    """Build each vector of a gather from its picks, in one stream or across several."""
    cdef const int32_t* targets = <const int32_t*>(step + 1)
    cdef const int32_t* counts = targets + step.vectors
    cdef const Pick* upcoming = <const Pick*>(counts + step.vectors)
    cdef vec v[STRIP_VECTORS]
    cdef Py_ssize_t vector
    cdef int32_t target
    cdef int i
    for vector in range(step.vectors):
        for i in range(s.width):
            v[i] = splat(0)
        for _ in range(counts[vector]):
            for i in range(s.width):
                v[i] = pick(v[i], load(place(s, &upcoming.source, i)), s.stored + upcoming.pattern)
            upcoming += 1
        target = targets[vector]
        for i in range(s.width):
            store(place(s, &target, i), v[i])


cdef inline void gather(const Group* group, const Gather* step) noexcept nogil:
    cdef Group g = group[0]
    cdef Py_ssize_t across = strips_over(g.streams), strip, stream
    if REAL_BITS != 32:
        return
    for strip in range(across):
        gather_strip(strip_across(g, strip), step)
    for stream in range(across * STRIP_VECTORS, g.streams):
        gather_strip(strip_along(g, stream, 1), step)


cdef inline void transpose(const Group* group, const Transpose* step) noexcept nogil:
    cdef Group g = group[0]
    cdef vec square[VLEN]
    cdef const int32_t* addresses
    cdef real* memory
    cdef Py_ssize_t stream
    cdef int i
    if REAL_BITS != 32:
        return
    for stream in range(g.streams):
        memory, addresses = <real*>(g.memory + stream * g.stride), <const int32_t*>(step + 1)
        for _ in range(step.squares):
            for i in range(VLEN):
                square[i] = load(memory + addresses[i])
            transpose_square(square)
            for i in range(VLEN):
                store(memory + addresses[VLEN + i], square[i])
            addresses += 2 * VLEN


cdef inline bint holds_nan(const float* numbers, Py_ssize_t count) noexcept nogil:
    cdef vec v, found = splat(0)
    cdef Py_ssize_t vector
    if REAL_BITS != 32:
        return False
    for vector in range(count // VLEN):
        v = load(<const real*>numbers + vector * VLEN)
        found = if_equal(v, v, found, v)
    return total(found) != 0


cdef inline bint copy_runs(
    float* target, const float* source, const Run* runs, Py_ssize_t count, bint finite_only
) noexcept nogil:
    """Copy runs between two arrays. True if a number was NaN, or with `finite_only`, infinite."""
    cdef vec v, found = splat(0)
    cdef const real* origin
    cdef real* goal
    cdef Py_ssize_t i, left
    if REAL_BITS != 32:
        return False
    for i in range(count):
        origin, goal = <const real*>(source + runs[i].source), <real*>(target + runs[i].target)
        left = runs[i].length
        while left > VLEN:
            v = load(origin)
            store(goal, v)
            found = fma(v, splat(0), found) if finite_only else if_equal(v, v, found, v)
            origin, goal, left = origin + VLEN, goal + VLEN, left - VLEN
        v = load_first(origin, left)
        store_first(goal, v, left)
        found = fma(v, splat(0), found) if finite_only else if_equal(v, v, found, v)
    return total(found) != 0
