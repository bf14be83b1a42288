# What the engine and a cell's kernels tell each other. Sizes and positions count numbers, and
# strides count bytes. docs/architecture.md has the glossary.

from libc.stdint cimport int64_t

cdef enum Activation:  # the first four have Paddle's numbers
    IDENTITY
    SIGMOID
    TANH
    RELU
    HARD_SIGMOID

cdef enum:
    MOST_GATES = 4
    MOST_SLOTS = 7
    MOST_STATES = 2
    MOST_STAGES = 2

# A cell's options, and where its numbers lie.
cdef struct CellLayout:
    Activation gate_activation
    Activation activation
    double clip  # infinity for none
    bint saturates_nan  # a NaN argument of a gate or the candidate counts as the highest one
    int flags  # the cell's own options
    const char* unit_weights  # padded rows of weights that act on one unit each, or NULL
    Py_ssize_t hidden
    Py_ssize_t padded  # hidden, rounded up to whole vectors
    Py_ssize_t span  # the widest slot, rounded up to whole vectors
    # An input row holds W x + b for all gates, in any order and with no gap between them.
    Py_ssize_t input_width  # rounded up to whole vectors
    Py_ssize_t gate_at[MOST_GATES]
    # A lane holds the slots, each padded to whole vectors.
    Py_ssize_t lane_width
    Py_ssize_t lane_at[MOST_SLOTS]
    # Where a product leaves the numbers of a slot: in that slot, or else before all the slots, with
    # no padding between one gate and the next.
    Py_ssize_t product_at[MOST_SLOTS]
    # A saved row holds the same slots with no padding.
    Py_ssize_t saved_width
    Py_ssize_t saved_at[MOST_SLOTS]
    # A gradient row begins with the gradients of W x + b. It also holds those of each stage's
    # product, which may be the same numbers. Neither has padding between its gates.
    Py_ssize_t gradient_at[MOST_STAGES]

# One step of the backward pass, on `count` lanes.
#
# Saved rows and gradient rows have no padding, so a slot's last vector reads some numbers of the
# next slot and writes over them. A kernel takes the vectors from last to first and the slots from
# first to last, so the right values are written last.
cdef struct BackStep:
    Py_ssize_t count
    const char* saved  # the saved rows of the whole batch
    const int64_t* rows  # each lane's row among those
    const char* grad_y  # a span per lane
    const char* previous  # per lane, a span for each state as it was before the step
    # Per lane, a span for each state's gradient, then one for that of the second stage's source.
    char* carried
    char* gradients  # out: a gradient row per lane
    Py_ssize_t gradient_stride
    char* unit_sums  # padded rows to add to: the gradients of the biases and the unit weights

# Arguments: the cell, an input row per lane, the lanes, and how many.
ctypedef void (*ForwardKernel)(const CellLayout*, const char*, char*, Py_ssize_t) noexcept nogil
ctypedef void (*BackwardKernel)(const CellLayout*, const BackStep*) noexcept nogil

cdef struct StageKernels:
    ForwardKernel forward  # or NULL
    BackwardKernel backward
