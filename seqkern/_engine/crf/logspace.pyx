"""Sums over a chain's paths in float64 logarithms. That is slow, but nothing can underflow.

`states` are the logarithms of the sums so far, less their largest. `extras` are the marginals.
"""

from libc.math cimport INFINITY, exp, log
from libc.string cimport memcpy, memset

from seqkern._simd.crf_table cimport Scores

# A term this far below the largest changes no float64 sum, so it is spared its exp().
cdef double NEGLIGIBLE = -50

cdef struct Sum:
    double largest
    double rest  # the sum is exp(largest) * rest


cdef Sum sum_exponentials(
    const double* state, const void* transitions, Py_ssize_t tags, double* out
) noexcept nogil:
    """Sum exp(state + transitions). `out` gets the terms, each divided by the largest."""
    cdef Sum result = Sum(largest=-INFINITY, rest=0)
    cdef Py_ssize_t i
    cdef double below
    for i in range(tags):
        out[i] = state[i] + (<const double*>transitions)[i]
        result.largest = max(result.largest, out[i])
    for i in range(tags):
        below = out[i] - result.largest
        out[i] = exp(below) if below > NEGLIGIBLE else 0
        result.rest += out[i]
    return result


cdef inline double log_of(Sum total) noexcept nogil:
    return total.largest + log(total.rest) if total.rest else -INFINITY


cdef inline const double* transitions_into(Scores s, Py_ssize_t tag) noexcept nogil:
    return <const double*>s.arriving + tag * s.pitch


cdef double subtract_largest(double* row, Py_ssize_t tags) noexcept nogil:
    """Subtract a row's largest number from all of it, and return that number."""
    cdef double largest = -INFINITY
    cdef Py_ssize_t j
    for j in range(tags):
        largest = max(largest, row[j])
    for j in range(tags):
        row[j] -= largest
    return largest


cdef void sum_forward(Chain* chain, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    """Take steps [first, stop) of the forward algorithm, adding to the chain's log_total."""
    cdef Scores s = chain.scores[0]
    cdef double* state = <double*>chain.states + (first * s.pitch if chain.keeps_steps else 0)
    cdef double* terms = <double*>chain.carried
    cdef Py_ssize_t t, j
    for t in range(first, stop):
        memcpy(state, <const double*>chain.emissions + t * s.tags, s.tags * sizeof(double))
        (<double*>chain.peaks)[t - first] = subtract_largest(state, s.tags)
        for j in range(s.tags):
            if t == 0:
                state[j] += (<const double*>s.start)[j]
            elif state[j] > -INFINITY:
                state[j] += log_of(
                    sum_exponentials(state - s.pitch, transitions_into(s, j), s.tags, terms)
                )
        chain.log_total += subtract_largest(state, s.tags)
        for j in range(s.tags):
            chain.lost |= not state[j] <= 0
        state += s.pitch
    state -= s.pitch
    if stop == chain.length:
        chain.log_total += log_of(sum_exponentials(state, s.end, s.tags, terms))
        chain.lost |= not chain.log_total > -INFINITY
    elif not chain.keeps_steps:
        memcpy(<double*>chain.states - s.pitch, state, s.tags * sizeof(double))


cdef void sum_backward(Chain* chain, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    """Compute the marginals and transition counts of steps [first, stop), last step first.

    Each tag hands its marginal back to the tags of the step before, by their shares of its sum.
    """
    cdef Scores s = chain.scores[0]
    cdef double* terms = <double*>chain.carried
    cdef const double* state
    cdef double* marginals
    cdef double share
    cdef Py_ssize_t t, i, j
    for t in range(stop - 1, first - 1, -1):
        state = <const double*>chain.states + t * s.pitch
        marginals = <double*>chain.extras + t * s.pitch
        if t + 1 == chain.length:
            share = 1 / sum_exponentials(state, s.end, s.tags, terms).rest
            for i in range(s.tags):
                marginals[i] = share * terms[i]
        else:
            memset(marginals, 0, s.tags * sizeof(double))
            for j in range(s.tags):
                if marginals[s.pitch + j] == 0:
                    continue
                share = marginals[s.pitch + j] / sum_exponentials(
                    state, transitions_into(s, j), s.tags, terms
                ).rest
                for i in range(s.tags):
                    marginals[i] += share * terms[i]
                    if chain.transition_counts:
                        chain.transition_counts[i * s.pitch + j] += chain.weight * share * terms[i]
        for i in range(s.tags):
            (<double*>chain.marginals)[t * s.tags + i] = chain.weight * marginals[i]
