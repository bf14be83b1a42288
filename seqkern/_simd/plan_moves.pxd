# The steps of a frame plan that only move numbers.

from libc.stdint cimport int32_t

from seqkern._simd.packing cimport transpose as transpose_square
from seqkern._simd.plan_table cimport Gather, Group, Pick, Run, Transpose
from seqkern._simd.vector cimport (
    REAL_BITS,
    VLEN,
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


cdef inline void gather(const Group* group, const Gather* step) noexcept nogil:
    cdef Group g = group[0]
    cdef Py_ssize_t vectors = step.vectors, stream, i
    cdef const int32_t* targets = <const int32_t*>(step + 1)
    cdef const int32_t* counts = targets + vectors
    cdef const Pick* upcoming
    cdef real* memory
    cdef vec v
    if REAL_BITS != 32:
        return
    for stream in range(g.streams):
        memory, upcoming = <real*>(g.memory + stream * g.stride), <const Pick*>(counts + vectors)
        for i in range(vectors):
            v = splat(0)
            for _ in range(counts[i]):
                v = pick(v, load(memory + upcoming.source), g.stored + upcoming.pattern)
                upcoming += 1
            store(memory + targets[i], v)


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


cdef inline bint copy_runs(
    float* target, const float* source, const Run* runs, Py_ssize_t count
) noexcept nogil:
    cdef vec v, found = splat(0)
    cdef const real* origin
    cdef real* place
    cdef Py_ssize_t i, left
    if REAL_BITS != 32:
        return False
    for i in range(count):
        origin, place = <const real*>(source + runs[i].source), <real*>(target + runs[i].target)
        left = runs[i].length
        while left > VLEN:
            v = load(origin)
            store(place, v)
            found = if_equal(v, v, found, splat(1))
            origin, place, left = origin + VLEN, place + VLEN, left - VLEN
        v = load_first(origin, left)
        store_first(place, v, left)
        found = if_equal(v, v, found, splat(1))
    return total(found) != 0
