from libc.stdint cimport int32_t

from seqkern._base.status cimport Status
from seqkern._engine.rnn.layer cimport Layer
from seqkern._engine.rnn.walk cimport States
from seqkern._simd.cell_table cimport MOST_STATES

# What y holds at a step that the lengths or the mask leave out.
cdef enum Gap:
    ZEROS
    LAST_STATE  # the output state that it passes on, which may be the initial one
    LAST_OUTPUT  # the output of the step before, or zeros

# One or two directions side by side, on a padded batch. y has a row for each row of x.
cdef struct Padded:
    const Layer* layers  # one for each direction
    int directions
    Py_ssize_t steps
    Py_ssize_t sequences
    bint batch_first
    const char* x
    const int32_t* lengths  # or NULL; each from 0 to `steps`
    const int32_t* mask  # or NULL: for each row of x, whether its step is taken
    Gap gap  # with anything but ZEROS, there is one forward direction
    bint empty_ends_in_zeros  # otherwise an empty sequence keeps its initial state
    States initial[MOST_STATES]
    States final[MOST_STATES]  # out
    char* y  # out, or NULL

cdef Status run_padded(const Padded* padded) noexcept nogil
