# Runs the passes along one sequence of a linear-chain CRF, a vector of tags at a time.
#
# The sums over paths are products of probabilities, rescaled at each step:
#
#     arrived[t] = states[t - 1] @ leaving
#     extras[t] = exp(emissions[t] - peaks[t]) * ceilings / sum(states[t - 1])
#     states[t] = arrived[t] * extras[t]
#
# A state that underflows is off by no more than the smallest normal number. That cannot matter
# while every later `arrived` is far larger; if one is not, the chain is lost.

from libc.math cimport INFINITY, NAN, log
from libc.string cimport memset

from seqkern._simd.crf_table cimport TAG_UNIT, Chain, CrfKernels, Model, Scores
from seqkern._simd.packing cimport transpose
from seqkern._simd.reductions cimport exp_nonpositive, elements_for, load_padded
from seqkern._simd.vector cimport (
    VLEN,
    at_least,
    at_most,
    by_type,
    first_equal,
    fma,
    if_less,
    largest,
    load,
    real,
    splat,
    store,
    store_first,
    total,
    vec,
)

cdef enum:
    # Vectors of tags in hand at once. With two sums each, they hide the latency of an addition.
    STRIP = 4
    # Steps between two subtractions of the lead, which is the best score so far. Finding it takes
    # longer than a step, and scores drift little in a few steps.
    STEPS_PER_LEAD = 4


cdef inline real least_sum() noexcept nogil:
    """Return the smallest sum that the scaled sums trust. A smaller one loses the chain.

    What 10,000 tags can lose to underflow is only a rounding error in a sum of this size, and its
    reciprocal is far from overflow.
    """
    return by_type(1e-27, 1e-200)


cdef inline real least_score() noexcept nogil:
    """Return the lowest score, relative to the lead, that decoding trusts.

    Below it, float32 cannot tell apart scores that differ by 1e-4. Float64 has no such limit.
    """
    return by_type(-1024, -INFINITY)


cdef inline vec absorb(bint best, vec so_far, real state, vec transition, vec one) noexcept nogil:
    """Return so_far + state * transition, or if `best`, max(so_far, state + transition)."""
    if best:  # It adds by a multiply-add, since on AMD plain additions compete with maxima.
        return at_least(fma(splat(state), one, transition), so_far)
    return fma(splat(state), transition, so_far)


cdef inline void advance_strip(
    bint best, const real* state, const real* matrix, Py_ssize_t tags, Py_ssize_t pitch,
    int vectors, real* out,
) noexcept nogil:
    """Compute a few vectors of advance()'s result, with even and odd rows summed apart."""
    cdef vec even[STRIP]
    cdef vec odd[STRIP]
    cdef vec one = splat(tags > 0)  # a constant would turn the multiply-add back into an addition
    cdef Py_ssize_t i = 0
    cdef int j
    for j in range(vectors):
        even[j] = odd[j] = splat(-INFINITY if best else 0)
    while True:  # an odd count of tags is followed by a row of padding
        for j in range(vectors):
            even[j] = absorb(best, even[j], state[i], load(matrix + j * VLEN), one)
            odd[j] = absorb(best, odd[j], state[i + 1], load(matrix + pitch + j * VLEN), one)
        matrix += 2 * pitch
        i += 2
        if i >= tags:
            break
    for j in range(vectors):
        store(out + j * VLEN, at_least(even[j], odd[j]) if best else even[j] + odd[j])


cdef inline void advance(
    bint best, const real* state, const char* transitions, Py_ssize_t tags, Py_ssize_t pitch,
    real* out,
) noexcept nogil:
    """Set out = state @ transitions. If `best`, use max for the sum and + for the product."""
    cdef const real* matrix = <const real*>transitions
    cdef Py_ssize_t at = 0
    while pitch - at >= STRIP * VLEN:
        advance_strip(best, state, matrix + at, tags, pitch, STRIP, out + at)
        at += STRIP * VLEN
    if pitch - at == 3 * VLEN:
        advance_strip(best, state, matrix + at, tags, pitch, 3, out + at)
    elif pitch - at == 2 * VLEN:
        advance_strip(best, state, matrix + at, tags, pitch, 2, out + at)
    elif pitch > at:
        advance_strip(best, state, matrix + at, tags, pitch, 1, out + at)


cdef inline vec vector_of(const void* row, Py_ssize_t j) noexcept nogil:
    return load(<const real*>row + j * VLEN)


cdef inline real copy_padded(
    real* out, const real* row, Py_ssize_t tags, Py_ssize_t pitch
) noexcept nogil:
    """Copy a row of scores, pad it with -inf, and return its largest score."""
    cdef vec peak = splat(-INFINITY), v
    cdef Py_ssize_t j
    for j in range(pitch // VLEN):
        v = splat(-INFINITY)
        if j * VLEN < tags:
            v = load_padded(row + j * VLEN, elements_for(tags - j * VLEN), -INFINITY)
        store(out + j * VLEN, v)
        peak = at_least(peak, v)
    return largest(peak)


cdef inline real copy_shifted(
    Scores s, char* target, Py_ssize_t target_rows, const char* source, Py_ssize_t rows
) noexcept nogil:
    """Copy rows with their largest number subtracted, and pad them with -inf to `target_rows`.

    Returns what was subtracted, or NaN if any number is NaN or +inf.
    """
    cdef real* out = <real*>target
    cdef real shift = -INFINITY
    cdef vec poison = splat(0), v  # a sum that turns NaN if any term is
    cdef Py_ssize_t i
    for i in range(rows):
        shift = max(shift, copy_padded(out + i * s.pitch, <const real*>source + i * s.tags, s.tags,
                                       s.pitch))
    if shift == -INFINITY:
        shift = 0
    for i in range(target_rows * s.pitch // VLEN):
        v = vector_of(out, i) - splat(shift) if i * VLEN < rows * s.pitch else splat(-INFINITY)
        store(out + i * VLEN, v)
        poison = poison + v
    return shift if total(poison) <= 0 else NAN


cdef inline void exponentiate(Scores s) noexcept nogil:
    """Exponentiate the scores in place, and divide each column of `leaving` by its ceiling."""
    cdef real* column
    cdef vec ceiling
    cdef Py_ssize_t i, j
    for j in range(s.pitch // VLEN):
        column = <real*>s.leaving + j * VLEN
        ceiling = splat(by_type(-3e38, -1e308))  # finite, even for a tag that nothing leads to
        for i in range(s.tags):
            ceiling = at_least(ceiling, load(column + i * s.pitch))
        for i in range(s.pitch):
            store(column + i * s.pitch, exp_nonpositive(load(column + i * s.pitch) - ceiling))
        store(<real*>s.ceilings + j * VLEN, exp_nonpositive(ceiling))
        store(<real*>s.start + j * VLEN, exp_nonpositive(vector_of(s.start, j)))
        store(<real*>s.end + j * VLEN, exp_nonpositive(vector_of(s.end, j)))


cdef inline void prepare(Scores* scores, const Model* model, bint scaled) noexcept nogil:
    """Fill `scores` from the caller's model, as probabilities if `scaled`."""
    cdef Scores s = scores[0]
    cdef vec square[VLEN]
    cdef Py_ssize_t i, j, k
    # Until they are exponentiated, the ceilings serve as zeros.
    memset(s.ceilings, 0, s.pitch * sizeof(real))
    scores.shifts.transitions = copy_shifted(s, s.leaving, s.pitch, model.transitions, s.tags)
    scores.shifts.start = copy_shifted(s, s.start, 1, model.start if model.start else s.ceilings, 1)
    scores.shifts.end = copy_shifted(s, s.end, 1, model.end if model.end else s.ceilings, 1)
    if scaled:
        exponentiate(s)
    # `arriving` is the transpose of `leaving`.
    for i in range(s.pitch // VLEN):
        for j in range(s.pitch // VLEN):
            for k in range(VLEN):
                square[k] = vector_of(<real*>s.leaving + (i * VLEN + k) * s.pitch, j)
            transpose(square)
            for k in range(VLEN):
                store(<real*>s.arriving + (j * VLEN + k) * s.pitch + i * VLEN, square[k])


cdef inline void sum_forward_with(
    Chain* chain, Py_ssize_t first, Py_ssize_t stop, Py_ssize_t pitch
) noexcept nogil:
    """Take steps [first, stop) by the equations at the top, adding to the chain's log_total."""
    cdef Scores s = chain.scores[0]
    cdef Py_ssize_t vectors = pitch // VLEN, base = first * pitch if chain.keeps_steps else 0, t, j
    cdef real* state = <real*>chain.states + base
    cdef real* extra = <real*>chain.extras + base
    cdef real* peaks = <real*>chain.peaks - first
    cdef real* row
    cdef vec least = splat(1), sums = splat(0), arrived, v
    cdef real scale
    cdef double scales = 1, last_sum = 1
    # These loops do not wait for the step before, so they are kept out of the one that does.
    for t in range(first, stop):
        peaks[t] = copy_padded(extra + (t - first) * pitch,
                               <const real*>chain.emissions + t * s.tags, s.tags, pitch)
    for t in range(first, stop):
        row = extra + (t - first) * pitch
        for j in range(vectors):
            v = exp_nonpositive(vector_of(row, j) - splat(peaks[t]))
            store(row + j * VLEN, v * vector_of(s.ceilings if t else s.start, j))
    for j in range(vectors):
        v = vector_of(state - pitch if first else extra, j)
        sums = sums + v
        if first == 0:
            store(state + j * VLEN, v)
    if first == 0:
        state, extra, first = state + pitch, extra + pitch, 1
    for _ in range(first, stop):
        scale, sums = 1 / total(sums), splat(0)
        advance(False, state - pitch, s.leaving, s.tags, pitch, state)
        for j in range(vectors):
            arrived, v = vector_of(state, j), vector_of(extra, j)
            # A tag whose extra is 0 gets a state of 0, however small its `arrived`.
            least = at_most(least, if_less(splat(0), v, arrived, splat(1)))
            v = v * splat(scale)
            store(extra + j * VLEN, v)
            store(state + j * VLEN, arrived * v)
            sums = sums + arrived * v
        scales *= scale
        if not 1e-100 < scales < 1e100:  # a logarithm is slow, so it waits until one is needed
            chain.log_total -= log(scales)
            scales = 1
        state, extra = state + pitch, extra + pitch
    state -= pitch
    chain.lost |= not -largest(-least) >= least_sum()
    if stop == chain.length:
        sums = splat(0)
        for j in range(vectors):
            sums = fma(vector_of(state, j), vector_of(s.end, j), sums)
        chain.lost |= not total(sums) >= least_sum()
        last_sum = total(sums)
    elif not chain.keeps_steps:
        for j in range(vectors):
            store(<real*>chain.states - pitch + j * VLEN, vector_of(state, j))
    chain.log_total += log(last_sum / scales)


cdef inline void count_transitions(
    const Chain* chain, Py_ssize_t first, Py_ssize_t stop, Py_ssize_t pitch, Py_ssize_t column,
    int vectors,
) noexcept nogil:
    """Add weight * states[t - 1].T @ extras[t] to some columns of the transition counts."""
    cdef vec sums[TAG_UNIT][2]
    cdef real part[2 * VLEN]
    cdef const real* state
    cdef const real* extra
    cdef double* target
    cdef double weight = chain.weight
    cdef Py_ssize_t tag = 0, t
    cdef int i, j
    while tag < chain.scores.tags:
        for i in range(TAG_UNIT):
            for j in range(vectors):
                sums[i][j] = splat(0)
        t = first
        while True:
            state = <const real*>chain.states + (t - 1) * pitch + tag
            extra = <const real*>chain.extras + t * pitch + column
            for i in range(TAG_UNIT):
                for j in range(vectors):
                    sums[i][j] = fma(splat(state[i]), vector_of(extra, j), sums[i][j])
            t += 1
            if t == stop:
                break
        for i in range(TAG_UNIT):
            target = chain.transition_counts + (tag + i) * pitch + column
            for j in range(vectors):
                store(part + j * VLEN, sums[i][j])
            for j in range(vectors * VLEN):
                target[j] += weight * part[j]
        tag += TAG_UNIT


cdef inline void sum_backward_with(
    Chain* chain, Py_ssize_t first, Py_ssize_t stop, Py_ssize_t pitch
) noexcept nogil:
    """Compute the marginals and transition counts of steps [first, stop), last step first.

    This differentiates sum_forward. `carried` is the gradient of a state, and each row of the
    extras becomes the gradient of `arrived`.
    """
    cdef Scores s = chain.scores[0]
    cdef Py_ssize_t vectors = pitch // VLEN, t, j
    cdef real* carried = <real*>chain.carried
    cdef const real* state = <const real*>chain.states + (stop - 1) * pitch
    cdef real* extra = <real*>chain.extras + (stop - 1) * pitch
    cdef real* marginals = <real*>chain.marginals + (stop - 1) * s.tags
    cdef const void* given = s.end if stop == chain.length else chain.carried
    cdef vec sums = splat(0), weight = splat(chain.weight), v
    # Marginals add up to 1. Making them do so at each call keeps rounding errors from piling up.
    for j in range(vectors):
        sums = fma(vector_of(state, j), vector_of(given, j), sums)
    for j in range(vectors):
        store(carried + j * VLEN, vector_of(given, j) / splat(total(sums)))
    for t in range(stop - 1, first - 1, -1):
        for j in range(vectors):
            v = vector_of(carried, j)
            store(extra + j * VLEN, v * vector_of(extra, j))
            if j * VLEN < s.tags:
                store_first(marginals + j * VLEN, v * vector_of(state, j) * weight,
                            elements_for(s.tags - j * VLEN))
        if t:
            advance(False, extra, s.arriving, s.tags, pitch, carried)
        state, extra, marginals = state - pitch, extra - pitch, marginals - s.tags
    if chain.transition_counts and stop > 1:
        for j in range(vectors // 2):
            count_transitions(chain, max(first, 1), stop, pitch, 2 * j * VLEN, 2)
        if vectors % 2:
            count_transitions(chain, max(first, 1), stop, pitch, pitch - VLEN, 1)


cdef inline void best_forward_with(
    Chain* chain, Py_ssize_t first, Py_ssize_t stop, Py_ssize_t pitch
) noexcept nogil:
    """Take steps [first, stop) of Viterbi's forward pass.

    `extras` are the best scores on arrival. `states` have the emissions added, and now and then the
    lead subtracted, so that they stay small at any length.
    """
    cdef Scores s = chain.scores[0]
    cdef Py_ssize_t vectors = pitch // VLEN, t, j
    cdef real* state = <real*>chain.states + first * pitch
    cdef real* arrived = <real*>chain.extras + first * pitch
    cdef vec leaders = splat(-INFINITY if first else 0), poison = splat(0), least = splat(0)
    cdef vec peak, lead, v
    cdef real* peaks = <real*>chain.peaks
    if first:
        for j in range(vectors):
            leaders = at_least(leaders, vector_of(state - pitch, j))
    for t in range(first, stop):
        peaks[t - first] = copy_padded(state + (t - first) * pitch,
                                       <const real*>chain.emissions + t * s.tags, s.tags, pitch)
    for t in range(first, stop):
        peak = splat(peaks[t - first])
        lead = splat(largest(leaders) if t % STEPS_PER_LEAD == 0 else 0)
        leaders = splat(-INFINITY)
        if t:
            advance(True, state - pitch, s.leaving, s.tags, pitch, arrived)
        else:
            for j in range(vectors):
                store(arrived + j * VLEN, vector_of(s.start, j))
        for j in range(vectors):
            v = (vector_of(state, j) - peak) - lead
            poison = poison + at_most(v, splat(0))
            v = v + vector_of(arrived, j)
            store(state + j * VLEN, v)
            leaders = at_least(leaders, v)
        least = at_most(least, lead)
        state, arrived = state + pitch, arrived + pitch
    chain.lost |= not (total(poison) <= 0 and -largest(-least) > least_score())


cdef inline Py_ssize_t first_reaching(
    real score, const real* state, const void* transitions, Py_ssize_t vectors
) noexcept nogil:
    """Return the lowest tag at which state + transitions equals `score`."""
    cdef Py_ssize_t tag = 0, j, element
    for j in range(vectors - 1, -1, -1):
        element = first_equal(vector_of(state, j) + vector_of(transitions, j), splat(score))
        tag = j * VLEN + element if element < VLEN else tag
    return tag


cdef inline void best_backward_with(
    Chain* chain, Py_ssize_t first, Py_ssize_t stop, Py_ssize_t pitch
) noexcept nogil:
    """Trace the best path back through steps [first, stop).

    Searching for the path's own predecessors is cheaper than noting every tag's on the way forward.
    """
    cdef Scores s = chain.scores[0]
    cdef Py_ssize_t vectors = pitch // VLEN, t, j, tag = 0
    cdef const real* state = <const real*>chain.states + (stop - 1) * pitch
    cdef const char* transitions = s.end
    cdef vec leaders = splat(-INFINITY)
    cdef real score = 0, lowest = 0
    if stop == chain.length:
        for j in range(vectors):
            leaders = at_least(leaders, vector_of(state, j) + vector_of(transitions, j))
        score = largest(leaders)
    else:
        tag = chain.path[stop]
    for t in range(stop - 1, first - 1, -1):
        if t + 1 < chain.length:
            score = (<const real*>chain.extras)[(t + 1) * pitch + tag]
            transitions = s.arriving + tag * pitch * sizeof(real)
        chain.path[t] = tag = first_reaching(score, state, transitions, vectors)
        lowest = min(lowest, score)
        state -= pitch
    chain.lost |= not lowest > least_score()


# With the tags in one vector, a constant pitch leaves no loops but the one over the steps.

cdef inline void sum_forward(Chain* chain, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    if chain.scores.pitch == VLEN:
        sum_forward_with(chain, first, stop, VLEN)
    else:
        sum_forward_with(chain, first, stop, chain.scores.pitch)


cdef inline void sum_backward(Chain* chain, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    if chain.scores.pitch == VLEN:
        sum_backward_with(chain, first, stop, VLEN)
    else:
        sum_backward_with(chain, first, stop, chain.scores.pitch)


cdef inline void best_forward(Chain* chain, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    if chain.scores.pitch == VLEN:
        best_forward_with(chain, first, stop, VLEN)
    else:
        best_forward_with(chain, first, stop, chain.scores.pitch)


cdef inline void best_backward(Chain* chain, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    if chain.scores.pitch == VLEN:
        best_backward_with(chain, first, stop, VLEN)
    else:
        best_backward_with(chain, first, stop, chain.scores.pitch)


cdef inline void list_kernels(CrfKernels* kernels) noexcept nogil:
    kernels.prepare = prepare
    kernels.sum_forward = sum_forward
    kernels.sum_backward = sum_backward
    kernels.best_forward = best_forward
    kernels.best_backward = best_backward
