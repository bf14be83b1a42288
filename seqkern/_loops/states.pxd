# States on their way into and out of lanes. The backward pass moves their gradients the same way.

from libc.stdint cimport int64_t
from libc.string cimport memset

from seqkern._loops.batch cimport Batch, length_of
from seqkern._loops.rows cimport copy_row
from seqkern._loops.schedule cimport Step

# The state of layer l and sequence s is at data + l * layer_stride + s * stride.
cdef struct States:
    char* data  # NULL: zeros to read, or nothing to write
    Py_ssize_t layer_stride
    Py_ssize_t stride

# Where a thread's lanes keep their states.
cdef struct LaneStates:
    char* data
    Py_ssize_t stride
    Py_ssize_t size
    Py_ssize_t padded_size


cdef inline States from_layer(States states, Py_ssize_t layer) noexcept nogil:
    if states.data:
        states.data += layer * states.layer_stride
    return states


cdef inline void read_state(
    char* target, States states, int64_t sequence, Py_ssize_t size
) noexcept nogil:
    if states.data:
        copy_row(target, states.data + sequence * states.stride, size)
    else:
        memset(target, 0, size)


cdef inline void begin_lanes(
    LaneStates lanes, Step step, const int64_t* sequences, States initial
) noexcept nogil:
    cdef Py_ssize_t lane
    for lane in range(step.carried, step.live):
        if lanes.padded_size > lanes.size:
            memset(lanes.data + lane * lanes.stride, 0, lanes.padded_size)
        read_state(lanes.data + lane * lanes.stride, initial, sequences[lane], lanes.size)


cdef inline void end_lanes(
    LaneStates lanes, Step step, const int64_t* sequences, const int64_t* ended, States final
) noexcept nogil:
    cdef Py_ssize_t i, last
    cdef char* state
    for i in range(step.endings):
        state, last = lanes.data + ended[i] * lanes.stride, step.live - 1 - i
        if final.data:
            copy_row(final.data + sequences[ended[i]] * final.stride, state, lanes.size)
        if ended[i] != last:
            copy_row(state, lanes.data + last * lanes.stride, lanes.padded_size)


cdef inline void pass_over_empty(
    const Batch* batch, States initial, States final, Py_ssize_t size
) noexcept nogil:
    cdef Py_ssize_t sequence
    for sequence in range(batch.sequences if final.data else 0):
        if length_of(batch, sequence) == 0:
            read_state(final.data + sequence * final.stride, initial, sequence, size)
