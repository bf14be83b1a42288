"""Solves a CRF problem by its quick method, and the sequences that this loses by a careful one.

Scaled sums can underflow. So float32 gives way to float64, and that to sums of logarithms.
"""

from libc.math cimport NAN
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from seqkern._base.arena cimport Arena, allocate, release, reserve
from seqkern._base.status cimport DONE, OUT_OF_MEMORY
from seqkern._engine.crf.chains cimport LOG_SUMS, SCALED_SUMS, Method, solve
from seqkern._engine.numbers cimport number_at, set_number
from seqkern._engine.ragged.batch cimport length_of, ragged_batch


cdef inline char* reserve_like(Arena* arena, const void* original, Py_ssize_t count) noexcept nogil:
    """Reserve that many 8-byte numbers, unless the first problem has no such array."""
    return reserve(arena, 8 * count) if original else <char*>NULL


cdef void lay_out(Problem* rest, Arena* arena, const Problem* p, Py_ssize_t rows) noexcept nogil:
    """Reserve the arrays of `rest`, a float64 problem for the sequences that `p` lost."""
    cdef Py_ssize_t tags = p.model.tags, sequences = p.lost_count
    rest.batch.offsets = <int64_t*>reserve(arena, 8 * (sequences + 1))
    rest.lost = <uint8_t*>reserve(arena, sequences)
    rest.model.transitions = reserve(arena, 8 * tags * tags)
    rest.model.start = reserve_like(arena, p.model.start, tags)
    rest.model.end = reserve_like(arena, p.model.end, tags)
    rest.emissions = reserve(arena, 8 * rows * tags)
    rest.labels = <int64_t*>reserve_like(arena, p.labels, rows)
    rest.weights = reserve_like(arena, p.weights, sequences)
    rest.path = <int64_t*>reserve_like(arena, p.path, rows)
    rest.totals = reserve_like(arena, p.totals, sequences)
    rest.marginals = reserve_like(arena, p.marginals, rows * tags)


cdef void widen(
    const Problem* p, const char* source, Py_ssize_t first, Py_ssize_t count, const char* target,
    Py_ssize_t place,
) noexcept nogil:
    """Copy source[first:first + count] into float64 at target[place], if there is a source."""
    cdef Py_ssize_t i
    if source:
        for i in range(count):
            (<double*>target)[place + i] = number_at(source, p.kernels.itemsize, first + i)


cdef void narrow(
    const Problem* p, char* target, Py_ssize_t first, Py_ssize_t count, const char* source,
    Py_ssize_t place,
) noexcept nogil:
    """Copy float64 from source[place] into target[first:first + count], if there is a target."""
    cdef Py_ssize_t i
    if target:
        for i in range(count):
            set_number(target, p.kernels.itemsize, first + i, (<const double*>source)[place + i])


cdef void take_inputs(Problem* rest, const Problem* p) noexcept nogil:
    """Make a float64 batch of the lost sequences."""
    cdef int64_t* offsets = <int64_t*>rest.batch.offsets
    cdef Py_ssize_t tags = p.model.tags, count = 0, longest = 0, sequence, first, length
    widen(p, p.model.transitions, 0, tags * tags, rest.model.transitions, 0)
    widen(p, p.model.start, 0, tags, rest.model.start, 0)
    widen(p, p.model.end, 0, tags, rest.model.end, 0)
    offsets[0] = 0
    for sequence in range(p.batch.sequences):
        if not p.lost[sequence]:
            continue
        first, length = p.batch.offsets[sequence], length_of(&p.batch, sequence)
        widen(p, p.emissions, first * tags, length * tags, rest.emissions, offsets[count] * tags)
        widen(p, p.weights, sequence, 1, rest.weights, count)
        if p.labels:
            memcpy(<int64_t*>rest.labels + offsets[count], p.labels + first, 8 * length)
        offsets[count + 1], longest = offsets[count] + length, max(longest, length)
        count += 1
    rest.batch = ragged_batch(offsets, count, longest)


cdef void give_results(const Problem* rest, Problem* p) noexcept nogil:
    """Copy the results of `rest` to the places of the lost sequences in `p`."""
    cdef Py_ssize_t tags = p.model.tags, count = 0, sequence, first, length, place
    for sequence in range(p.batch.sequences):
        if not p.lost[sequence]:
            continue
        first, length = p.batch.offsets[sequence], length_of(&p.batch, sequence)
        place = rest.batch.offsets[count]
        narrow(p, p.marginals, first * tags, length * tags, rest.marginals, place * tags)
        narrow(p, p.totals, sequence, 1, rest.totals, count)
        if p.path:
            memcpy(p.path + first, rest.path + place, 8 * length)
        count += 1


cdef Status solve_lost(Problem* p, Method method, const Kernels* float64) noexcept nogil:
    """Solve the lost sequences again, in float64 and by `method`."""
    cdef Problem rest = p[0]  # it adds to the same counts of transitions
    cdef Arena arena = Arena(NULL, 0)
    cdef Py_ssize_t rows = 0, sequence
    for sequence in range(p.batch.sequences):
        rows += p.lost[sequence] * length_of(&p.batch, sequence)
    lay_out(&rest, &arena, p, rows)
    if not allocate(&arena):
        return OUT_OF_MEMORY
    lay_out(&rest, &arena, p, rows)
    rest.kernels, rest.method = float64, method
    take_inputs(&rest, p)
    cdef Status status = solve_with_retries(&rest, float64)
    if status == DONE:
        give_results(&rest, p)
    release(&arena)
    return status


cdef Status solve_with_retries(Problem* p, const Kernels* float64) noexcept nogil:
    """Solve a problem, and retry what it loses until no more careful method is left."""
    cdef Status status = solve(p)
    cdef Py_ssize_t i
    if status != DONE or p.lost_count == 0:
        return status
    if p.kernels != float64:
        return solve_lost(p, p.method, float64)
    if p.method == SCALED_SUMS:
        return solve_lost(p, LOG_SUMS, float64)
    if p.transition_counts:  # what is still lost has no path at all, or a NaN
        for i in range(p.model.tags * p.model.tags):
            p.transition_counts[i] = NAN
    return DONE
