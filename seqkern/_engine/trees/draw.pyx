"""Draws a class for each sample, by a random walk from the root."""

from cython cimport floating
from libc.math cimport exp, fabs, isnan, log2

from seqkern._engine.trees.bitcode cimport NO_LABEL, find_logits, has_nan, nanoseconds_per_node
from seqkern._engine.trees.stepwise cimport Work, run_work
from seqkern._engine.trees.tree cimport child_of

# A level waits for its logit, then for the exponential, then for the link.
cdef double LEVEL_NANOSECONDS = 50


cdef inline int64_t draw_label(const Draws* d, Py_ssize_t sample, floating* logit) noexcept nogil:
    """Walk from the root to a random leaf, and return its label, or NO_LABEL after a NaN.

    Each branch takes its part of the unit interval, so one uniform number decides them all.
    """
    cdef int64_t vertex = d.tree.root
    cdef double uniform = d.uniforms[sample], odds, unlikely
    cdef bint bit
    if vertex < 0 and has_nan(&d.classifier, sample):
        return NO_LABEL
    while vertex >= 0:
        find_logits(&d.classifier, sample, &vertex, &vertex, 1, <char*>logit)
        if isnan(logit[0]):
            return NO_LABEL
        odds = exp(-fabs(logit[0]))
        unlikely, bit = odds / (1 + odds), logit[0] > 0
        if uniform < unlikely:
            uniform, bit = uniform / unlikely, not bit
        else:
            uniform = (uniform - unlikely) / (1 - unlikely)
        vertex = child_of(&d.tree, vertex, bit)
    return ~vertex


cdef void draw_item(void* task, Py_ssize_t sample, Py_ssize_t _step, char* scratch) noexcept nogil:
    cdef const Draws* d = <const Draws*>task
    if d.classifier.kernels.itemsize == 4:
        d.labels[sample] = draw_label(d, sample, <float*>scratch)
    else:
        d.labels[sample] = draw_label(d, sample, <double*>scratch)


cdef inline double walk_nanoseconds(const Draws* draws, double depth) noexcept nogil:
    return (1 + depth) * (LEVEL_NANOSECONDS + nanoseconds_per_node(&draws.classifier))


cdef double draw_nanoseconds(const Draws* draws) noexcept nogil:
    """Estimate the time of one sample's draw."""
    return walk_nanoseconds(draws, log2(draws.tree.classes))


cdef Status draw_labels(const Draws* draws) noexcept nogil:
    return run_work(Work(
        step=draw_item, job=<void*>draws, items=draws.samples, steps=1,
        scratch_bytes=sizeof(double), usual_nanoseconds=draw_nanoseconds(draws),
        most_nanoseconds=walk_nanoseconds(draws, draws.tree.depth),
    ))
