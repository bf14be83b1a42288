# Turns rows of logits into rows of log-probabilities, by one pass down the tree.
#
# The pass jumps about, so it cannot be vectorised along a row. It takes a vector of samples at a
# time instead, transposed so that each node's numbers lie together.

from seqkern._base.platform cimport prefetch
from seqkern._simd.packing cimport transpose
from seqkern._simd.softplus cimport softplus
from seqkern._simd.tree_table cimport Descent, Split
from seqkern._simd.vector cimport VLEN, load, real, splat, store, vec

cdef enum:
    SPLITS_AHEAD = 16  # at a few cycles each, about the latency of the last cache
    COST_BLOCK = 64  # nodes whose logits stay in the first cache until they become costs


cdef inline void exchange(
    real* rows, Py_ssize_t pitch, Py_ssize_t samples, real* columns, Py_ssize_t count, int width,
    bint to_rows,
) noexcept nogil:
    """Copy between rows[sample, i] and columns[i, sample], whose rows are `width` long."""
    cdef vec square[VLEN]
    cdef Py_ssize_t done = 0, i, j
    while width > 1 and done + VLEN <= count:
        for j in range(VLEN):
            square[j] = load(columns + (done + j) * VLEN if to_rows
                             else rows + min(j, samples - 1) * pitch + done)
        transpose(square)
        for j in range(VLEN):
            if not to_rows:
                store(columns + (done + j) * VLEN, square[j])
            elif j < samples:
                store(rows + j * pitch + done, square[j])
        done += VLEN
    for i in range(done, count):
        for j in range(width):
            if not to_rows:
                columns[i * width + j] = rows[min(j, samples - 1) * pitch + i]
            elif j < samples:
                rows[j * pitch + i] = columns[i * width + j]


cdef inline void subtract(real* out, const real* a, const real* b, int width) noexcept nogil:
    if width == 1:
        out[0] = a[0] - b[0]
    else:
        store(out, load(a) - load(b))


cdef inline void descend_with(Descent d, int width) noexcept nogil:
    cdef Py_ssize_t nodes = d.classes - 1, part = d.classes * width + VLEN, done = 0, count, i
    cdef real* zero_costs = <real*>d.scratch
    cdef real* one_costs = zero_costs + part
    cdef real* log_probs = one_costs + part
    cdef real* logits
    cdef real* kept
    cdef Split split
    while done < nodes:
        count, logits = min(<Py_ssize_t>COST_BLOCK, nodes - done), zero_costs + done * width
        store(logits + count * width, splat(0))  # softplus reads whole vectors
        exchange(<real*>d.rows + done, d.classes, d.samples, logits, count, width, False)
        softplus(<char*>logits, count * width, <char*>logits, <char*>(one_costs + done * width),
                 NULL)
        done += count
    store(log_probs + (d.splits[0].kept if nodes else 0) * <Py_ssize_t>width, splat(0))
    for i in range(nodes):
        split = d.splits[min(i + SPLITS_AHEAD, nodes - 1)]
        prefetch(log_probs + <Py_ssize_t>split.kept * width)
        prefetch(log_probs + <Py_ssize_t>split.added * width)
        split = d.splits[i]
        kept = log_probs + <Py_ssize_t>split.kept * width
        subtract(log_probs + <Py_ssize_t>split.added * width, kept,
                 one_costs + <Py_ssize_t>split.node * width, width)
        subtract(kept, kept, zero_costs + <Py_ssize_t>split.node * width, width)
    exchange(<real*>d.rows, d.classes, d.samples, log_probs, d.classes, width, True)


cdef inline void descend(const Descent* descent) noexcept nogil:
    if descent.samples == 1:
        descend_with(descent[0], 1)
    else:
        descend_with(descent[0], VLEN)
