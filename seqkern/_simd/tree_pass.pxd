# Passes over a whole tree: down for every class's log-probability, and up for the gradients.
#
# A pass jumps about, so it cannot be vectorised along a row. It takes a vector of samples at a
# time instead, transposed so that each slot's numbers lie together. `width` is the size of a slot,
# VLEN or 1, and is a constant in each inlined copy.

from libc.math cimport INFINITY
from libc.stdint cimport uint32_t

from seqkern._base.platform cimport prefetch
from seqkern._simd.activations cimport Bounds, activate, argument_limit
from seqkern._simd.cell_table cimport SIGMOID
from seqkern._simd.packing cimport transpose
from seqkern._simd.softplus cimport softplus
from seqkern._simd.tree_table cimport (
    ASCEND,
    DESCEND,
    KEEP_LOGITS,
    READ_GRADIENTS,
    WRITE_LOG_PROBS,
    WRITE_SLOPES,
    Split,
    TreePass,
)
from seqkern._simd.vector cimport VLEN, load, real, splat, store, vec

cdef enum:
    # Nodes whose logits are gathered at once: whole vectors, which stay in the first cache.
    SPLIT_BLOCK = 64


cdef inline real* slot_at(char* slots, Py_ssize_t slot, int width) noexcept nogil:
    return <real*>slots + slot * width


cdef inline vec get(const real* slot, int width) noexcept nogil:
    return splat(slot[0]) if width == 1 else load(slot)


cdef inline void put(real* slot, vec value, int width) noexcept nogil:
    if width == 1:
        slot[0] = (<real*>&value)[0]
    else:
        store(slot, value)


cdef inline void exchange(
    TreePass p, real* rows, char* slots, const uint32_t* order, int width, bint to_rows
) noexcept nogil:
    """Copy between column i of the rows and slot order[i], or slot i if there is no order."""
    cdef vec square[VLEN]
    cdef Py_ssize_t pitch = p.plan.classes, done = p.first, i, j
    cdef real* slot
    while width > 1 and done + VLEN <= p.stop:
        for j in range(VLEN):
            square[j] = load(slot_at(slots, order[done + j] if order else done + j, VLEN) if to_rows
                             else rows + min(j, p.samples - 1) * pitch + done)
        transpose(square)
        for j in range(VLEN):
            if not to_rows:
                store(slot_at(slots, order[done + j] if order else done + j, VLEN), square[j])
            elif j < p.samples:
                store(rows + j * pitch + done, square[j])
        done += VLEN
    for i in range(done, p.stop):
        slot = slot_at(slots, order[i] if order else i, width)
        for j in range(width):
            if not to_rows:
                slot[j] = rows[min(j, p.samples - 1) * pitch + i]
            elif j < p.samples:
                rows[j * pitch + i] = slot[j]


cdef inline void gather_logits(
    TreePass p, const Split* splits, Py_ssize_t count, char* logits, real* block, int width
) noexcept nogil:
    """Copy the logits of `count` splits into `block`, side by side."""
    cdef Py_ssize_t i
    store(block + (count - 1) * width // VLEN * VLEN, splat(0))  # whole vectors are read
    for i in range(count):
        prefetch(slot_at(p.slots, splits[i].slot, width))
        put(block + i * width, get(slot_at(logits, splits[i].node, width), width), width)


cdef inline void descend(
    TreePass p, const Split* splits, Py_ssize_t count, int width
) noexcept nogil:
    """Give the two children of each split their log-probabilities, from the split's own."""
    cdef real zero_costs[SPLIT_BLOCK * VLEN]
    cdef real one_costs[SPLIT_BLOCK * VLEN]
    cdef real* inherited
    cdef vec log_prob
    cdef Py_ssize_t i
    gather_logits(p, splits, count, p.slots, zero_costs, width)
    softplus(<char*>zero_costs, count * width, <char*>zero_costs, <char*>one_costs, NULL)
    for i in range(count):
        inherited = slot_at(p.slots, splits[i].slot, width)
        log_prob = get(inherited, width)
        put(inherited, log_prob - get(zero_costs + i * width, width), width)
        put(slot_at(p.slots, splits[i].node, width), log_prob - get(one_costs + i * width, width),
            width)


cdef inline void ascend(
    TreePass p, const Split* splits, Py_ssize_t count, int width
) noexcept nogil:
    """Pass the gradients up through some splits, the last one first.

    A child's slot holds the sum of the gradients of the classes below it. The inherited slot gets
    both children's sum, and the node's own slot gets its slope, the gradient of its logit.
    """
    cdef real zero_probs[SPLIT_BLOCK * VLEN]
    cdef real one_probs[SPLIT_BLOCK * VLEN]
    cdef Bounds limit = argument_limit(SIGMOID, INFINITY, False)
    cdef real* inherited
    cdef real* own
    cdef vec logit, zeros, ones
    cdef Py_ssize_t i
    gather_logits(p, splits, count, p.logits, one_probs, width)
    for i in range((count * width + VLEN - 1) // VLEN):
        logit = load(one_probs + i * VLEN)
        store(zero_probs + i * VLEN, activate(SIGMOID, limit, -logit))
        store(one_probs + i * VLEN, activate(SIGMOID, limit, logit))
    for i in range(count - 1, -1, -1):
        inherited = slot_at(p.slots, splits[i].slot, width)
        own = slot_at(p.slots, splits[i].node, width)
        zeros, ones = get(inherited, width), get(own, width)
        put(inherited, zeros + ones, width)
        # Not ones - (zeros + ones) * p, which cancels where p is near 1.
        put(own, ones * get(zero_probs + i * width, width)
            - zeros * get(one_probs + i * width, width), width)


cdef inline void run_phase_with(TreePass p, int width) noexcept nogil:
    cdef Py_ssize_t nodes = p.plan.classes - 1, count
    cdef bint by_class = p.phase == WRITE_LOG_PROBS or p.phase == READ_GRADIENTS
    cdef const uint32_t* order = p.plan.class_slots if by_class else NULL
    if not by_class:
        p.stop = min(p.stop, nodes)
    if p.phase == DESCEND or p.phase == ASCEND:
        if p.phase == DESCEND and p.first == 0:
            put(slot_at(p.slots, nodes, width), splat(0), width)
        while p.first < p.stop:
            count = min(<Py_ssize_t>SPLIT_BLOCK, p.stop - p.first)
            if p.phase == DESCEND:
                descend(p, p.plan.splits + p.first, count, width)
            else:
                ascend(p, p.plan.splits + nodes - p.first - count, count, width)
            p.first += count
    elif p.phase == WRITE_LOG_PROBS or p.phase == WRITE_SLOPES:
        exchange(p, <real*>p.rows, p.slots, order, width, True)
    else:
        exchange(p, <real*>p.gradients if by_class else <real*>p.rows,
                 p.logits if p.phase == KEEP_LOGITS else p.slots, order, width, False)


cdef inline void run_phase(const TreePass* tree_pass) noexcept nogil:
    if tree_pass.samples == 1:
        run_phase_with(tree_pass[0], 1)
    else:
        run_phase_with(tree_pass[0], VLEN)
