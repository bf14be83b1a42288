"""Walks along each sample's path, for the bit-code kernels and the hierarchical softmax."""

from cython cimport floating
from libc.math cimport isnan
from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memset

from seqkern._base.parallel cimport run_chunks, team_size
from seqkern._base.platform cimport flush_tiny_results, get_float_mode, prefetch, set_float_mode
from seqkern._base.prefetch cimport prefetch_row
from seqkern._engine.trees.tree cimport NODES_AHEAD

cdef enum:
    # Steps of a path taken at once: a whole number of vectors, and more than most paths have.
    STRETCH = 64

# Some tens of microseconds a chunk.
cdef Py_ssize_t SAMPLE_CHUNK = 64


cdef inline void logits_as(
    const Classifier* c, Py_ssize_t sample, const int64_t* nodes, const int64_t* upcoming,
    Py_ssize_t count, floating* logits,
) noexcept nogil:
    """Do find_logits() in one float type."""
    cdef Py_ssize_t size = c.weight.width * sizeof(floating), j
    cdef const char* x = c.x + sample * size
    c.kernels.trees.dot_rows(&c.weight, nodes, upcoming, count, x, <char*>logits)
    if c.bias:
        for j in range(count):
            prefetch(<const floating*>c.bias + upcoming[j])
            logits[j] += (<const floating*>c.bias)[nodes[j]]


cdef void find_logits(
    const Classifier* classifier, Py_ssize_t sample, const int64_t* nodes, const int64_t* upcoming,
    Py_ssize_t count, char* logits,
) noexcept nogil:
    """Compute weight[nodes] @ x[sample] + bias[nodes], and prefetch as many `upcoming` nodes."""
    if classifier.kernels.itemsize == 4:
        logits_as(classifier, sample, nodes, upcoming, count, <float*>logits)
    else:
        logits_as(classifier, sample, nodes, upcoming, count, <double*>logits)


cdef bint has_nan(const Classifier* classifier, Py_ssize_t sample) noexcept nogil:
    """True if a sample holds a NaN. A tree of one class has no logit to reveal that."""
    cdef Py_ssize_t width = classifier.weight.width, i
    for i in range(sample * width, (sample + 1) * width):
        if isnan((<const float*>classifier.x)[i] if classifier.kernels.itemsize == 4
                 else (<const double*>classifier.x)[i]):
            return True
    return False


cdef inline double stretch_loss(
    const Walk* w, Py_ssize_t sample, Py_ssize_t entry, Py_ssize_t count, floating* work
) noexcept nogil:
    """Return the loss of `count` steps of a path, and write their gradients if those are wanted."""
    cdef const Classifier* c = &w.classifier
    cdef const int64_t* nodes = w.paths.nodes + entry
    cdef const uint8_t* bits = w.paths.bits + entry
    cdef floating* slopes = work + STRETCH if w.slopes else NULL
    cdef double loss = 0
    cdef Py_ssize_t j
    logits_as(c, sample, nodes, nodes + NODES_AHEAD, count, work)
    # -log p(bit) is softplus(logit) for bit 0 and softplus(-logit) for bit 1.
    for j in range(count):
        work[j] *= 1 - 2 * bits[j]
    c.kernels.trees.softplus(<char*>work, count, <char*>work, NULL, <char*>slopes)
    for j in range(count):
        loss += work[j]
    if slopes:
        for j in range(count):
            (<floating*>w.slopes)[entry + j] = slopes[j] * (1 - 2 * bits[j])
        c.kernels.trees.combine_rows(&c.weight, nodes, count, w.slopes + entry * sizeof(floating),
                                     w.rows + sample * c.weight.width * sizeof(floating))
    return loss


cdef inline double walk_stretch(
    const Walk* w, Py_ssize_t sample, Py_ssize_t step, Py_ssize_t count, floating* work
) noexcept nogil:
    """Apply the operation to `count` steps of a sample's path, from `step` on.

    Returns what they add to per_sample[sample], before its scale.
    """
    cdef const Classifier* c = &w.classifier
    cdef Py_ssize_t entry = w.paths.offsets[sample] + step, j
    if w.operation == LOSS:
        return stretch_loss(w, sample, entry, count, work)
    cdef const int64_t* nodes = w.paths.nodes + entry
    cdef const uint8_t* bits = w.paths.bits + entry
    cdef floating* t = <floating*>(w.tmat + sample * w.tmat_stride) + step
    cdef double total = 0
    if w.operation == ADD_BIAS:
        for j in range(count):
            t[j] += (<const floating*>c.bias)[nodes[j]]
    elif w.operation == SUM_WHERE_SET:
        # Each bit picks 0 or the entry. Multiplying would let in a NaN that lies under a bit 0,
        # and a branch on random bits is slow.
        work[0] = 0
        for j in range(count):
            work[1] = t[j]
            total += work[bits[j]]
    elif w.operation == ADD_PRODUCTS:
        logits_as(c, sample, nodes, nodes + NODES_AHEAD, count, work)
        for j in range(count):
            t[j] += work[j]
    else:
        for j in range(count):
            prefetch_row(c.weight.data + nodes[j + NODES_AHEAD] * c.weight.width * sizeof(floating),
                         c.weight.width * sizeof(floating))
        c.kernels.trees.combine_rows(&c.weight, nodes, count, <char*>t,
                                     w.rows + sample * c.weight.width * sizeof(floating))
    return total


cdef inline void subtract_bits(
    Paths paths, Py_ssize_t first, Py_ssize_t stop, floating* tmat, Py_ssize_t width
) noexcept nogil:
    """Subtract each path's bits from its row of `tmat`.

    It has a loop of its own, since the general walk would cost more than this arithmetic.
    """
    cdef Py_ssize_t sample, entry, place
    for sample in range(first, stop):
        place = sample * width - paths.offsets[sample]
        for entry in range(paths.offsets[sample], paths.offsets[sample + 1]):
            tmat[place + entry] -= paths.bits[entry]


cdef inline void walk_samples(
    const Walk* w, Py_ssize_t first, Py_ssize_t stop, floating* per_sample
) noexcept nogil:
    cdef floating work[2 * STRETCH]
    cdef Py_ssize_t size = w.classifier.weight.width * sizeof(floating), sample, length, step
    cdef double total
    if w.operation == SUBTRACT_BITS:
        subtract_bits(w.paths, first, stop, <floating*>w.tmat, w.tmat_stride // sizeof(floating))
        return
    memset(work, 0, sizeof(work))  # softplus reads whole vectors
    for sample in range(first, stop):
        if w.slopes:
            memset(w.rows + sample * size, 0, size)
        length, step, total = w.paths.offsets[sample + 1] - w.paths.offsets[sample], 0, 0
        while step < length:
            total += walk_stretch(w, sample, step, min(<Py_ssize_t>STRETCH, length - step), work)
            step += STRETCH
        if per_sample:
            per_sample[sample] = w.scale * total


cdef void walk_range(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    cdef const Walk* w = <const Walk*>task
    # Only the loss flushes subnormal results to zero. Paddle's kernels are plain sums, as in NumPy.
    cdef uint64_t mode = flush_tiny_results() if w.operation == LOSS else get_float_mode()
    if w.classifier.kernels.itemsize == 4:
        walk_samples(w, first, stop, <float*>w.per_sample)
    else:
        walk_samples(w, first, stop, <double*>w.per_sample)
    set_float_mode(mode)


cdef double walk_nanoseconds(const Walk* walk) noexcept nogil:
    cdef double each = nanoseconds_per_node(&walk.classifier) if walk.classifier.weight.data else 1
    return walk.paths.offsets[walk.paths.samples] * each


cdef void walk_paths(const Walk* walk) noexcept nogil:
    cdef Py_ssize_t samples = walk.paths.samples
    cdef int threads = team_size(walk_nanoseconds(walk), samples)
    run_chunks(walk_range, <void*>walk, samples, min(SAMPLE_CHUNK, 1 + samples // (4 * threads)),
               threads)
