# What a target offers the engine for trees. Conventions are as in table.pxd.

from libc.stdint cimport int64_t, uint32_t

# Contiguous rows of `width` numbers.
cdef struct Table:
    const char* data
    Py_ssize_t width

# A node and its slot. A pass over the whole tree works in place, on one slot per class. The root
# has the last slot. At each node, the child for bit 0 inherits the node's slot, and the child for
# bit 1 takes the slot with the node's number.
cdef struct Split:
    uint32_t node
    uint32_t slot

# The order in which a pass visits a tree's nodes, and the slot in which each class ends up.
cdef struct Plan:
    Py_ssize_t classes
    const Split* splits  # every node, after its parent
    const uint32_t* class_slots

# Each phase of a pass has one move per class, or per node. The first three, in this order, turn
# logits into log-probabilities. The last four turn the gradients of those into the logits'.
cdef enum Phase:
    READ_LOGITS
    DESCEND
    WRITE_LOG_PROBS
    READ_GRADIENTS
    KEEP_LOGITS
    ASCEND
    WRITE_SLOPES

# The moves [first, stop) of one phase, for up to vlen samples.
cdef struct TreePass:
    Plan plan
    Phase phase
    Py_ssize_t first
    Py_ssize_t stop
    Py_ssize_t samples
    char* rows  # (samples, classes): a logit per node in, and the results out
    const char* gradients  # shaped like the rows
    # These have a vector per class, or a number if there is one sample.
    char* slots
    char* logits  # only for gradients

cdef struct TreeKernels:
    void (*dot_rows)(
        const Table*, const int64_t*, const int64_t*, Py_ssize_t, const char*, char*
    ) noexcept nogil
    void (*combine_rows)(
        const Table*, const int64_t*, Py_ssize_t, const char*, char*
    ) noexcept nogil
    void (*run_phase)(const TreePass*) noexcept nogil
    void (*softplus)(const char*, Py_ssize_t, char*, char*, char*) noexcept nogil
