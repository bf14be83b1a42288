# Walks over a block's steps, for every driver. Forwards it moves states into and out of the lanes,
# and backwards it moves their gradients the same way.

from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from seqkern._base.arena cimport round_up
from seqkern._base.parallel cimport must_return
from seqkern._base.prefetch cimport prefetch_row
from seqkern._engine.ragged.batch cimport Batch, length_of
from seqkern._engine.ragged.rows cimport copy_row
from seqkern._engine.rnn.cell cimport state_width
from seqkern._engine.rnn.layer cimport Layer
from seqkern._engine.rnn.schedule cimport Plan, Step
from seqkern._engine.rnn.sharing cimport Share

# One state of every layer and sequence. Strides count bytes.
cdef struct States:
    char* data  # NULL: zeros to read, or nothing to write
    Py_ssize_t layer_stride
    Py_ssize_t stride
    const int64_t* places  # of each sequence, or NULL for its own number

# One state's place in a share's lanes, and where it comes from and goes to.
cdef struct LaneState:
    char* data
    Py_ssize_t stride
    Py_ssize_t size  # in bytes
    Py_ssize_t padded_size
    Py_ssize_t unit_stride  # in transposed lanes, where `stride` is the size of a number
    States entering
    States leaving

# Takes the share's next step on its lanes.
ctypedef void (*StepTask)(Share* share, Step step) noexcept nogil


cdef inline States from_layer(States states, Py_ssize_t layer) noexcept nogil:
    """Return the states from that layer on."""
    if states.data:
        states.data += layer * states.layer_stride
    return states


cdef inline char* state_of(const States* states, int64_t sequence) noexcept nogil:
    return states.data + (states.places[sequence] if states.places else sequence) * states.stride


cdef inline void read_state(
    char* target, const States* states, int64_t sequence, Py_ssize_t size
) noexcept nogil:
    if states.data:
        copy_row(target, state_of(states, sequence), size)
    else:
        memset(target, 0, size)


cdef inline void begin_lanes(LaneState state, Step step, const int64_t* sequences) noexcept nogil:
    """Load the entering state into each lane that begins a sequence at this step."""
    cdef Py_ssize_t lane
    if state.entering.places:
        for lane in range(step.carried, step.live):
            prefetch_row(state_of(&state.entering, sequences[lane]), state.size)
    for lane in range(step.carried, step.live):
        if state.padded_size > state.size:
            memset(state.data + lane * state.stride, 0, state.padded_size)
        read_state(state.data + lane * state.stride, &state.entering, sequences[lane], state.size)


cdef inline void end_lanes(
    LaneState state, Step step, const int64_t* sequences, const int64_t* ended
) noexcept nogil:
    """Store the state of each sequence that ends, and move the last live lane into its place."""
    cdef Py_ssize_t i, last
    cdef char* lane
    for i in range(step.endings):
        lane, last = state.data + ended[i] * state.stride, step.live - 1 - i
        if state.leaving.data:
            copy_row(state_of(&state.leaving, sequences[ended[i]]), lane, state.size)
        if ended[i] != last:
            copy_row(lane, state.data + last * state.stride, state.padded_size)


cdef inline void copy_units(
    LaneState state, char* target, Py_ssize_t target_stride, const char* source,
    Py_ssize_t source_stride,
) noexcept nogil:
    """Copy one sequence's state number by number, to or from transposed lanes."""
    cdef Py_ssize_t i
    if state.stride == 4:
        for i in range(state.size // 4):
            memcpy(target + i * target_stride, source + i * source_stride, 4)
    else:
        for i in range(state.size // 8):
            memcpy(target + i * target_stride, source + i * source_stride, 8)


cdef inline void begin_transposed_lanes(
    LaneState state, Step step, const int64_t* sequences
) noexcept nogil:
    cdef Py_ssize_t lane
    cdef double zero = 0
    for lane in range(step.carried, step.live):
        if state.entering.data:
            copy_units(state, state.data + lane * state.stride, state.unit_stride,
                       state_of(&state.entering, sequences[lane]), state.stride)
        else:
            copy_units(state, state.data + lane * state.stride, state.unit_stride, <char*>&zero, 0)


cdef inline void end_transposed_lanes(
    LaneState state, Step step, const int64_t* sequences, const int64_t* ended
) noexcept nogil:
    cdef Py_ssize_t i, last
    cdef char* lane
    for i in range(step.endings):
        lane, last = state.data + ended[i] * state.stride, step.live - 1 - i
        if state.leaving.data:
            copy_units(state, state_of(&state.leaving, sequences[ended[i]]), state.stride, lane,
                       state.unit_stride)
        if ended[i] != last:
            copy_units(state, lane, state.unit_stride, state.data + last * state.stride,
                       state.unit_stride)


cdef inline LaneState lane_state(
    const Share* share, const Layer* layer, int state, char* data, Py_ssize_t stride,
    States entering, States leaving,
) noexcept nogil:
    """Describe one state's place in a share's lanes. Only a share that writes stores it."""
    cdef Py_ssize_t width = state_width(&layer.cell, state), size = layer.kernels.itemsize
    if not share.writes:
        leaving.data = NULL
    return LaneState(
        data=data, stride=stride, size=width * size,
        padded_size=round_up(width, layer.kernels.vlen) * size, unit_stride=0,
        entering=entering, leaving=leaving,
    )


cdef inline bint walk_block(
    Share* share, const Layer* layer, const LaneState* states, StepTask take_step, bint transposed
) noexcept nogil:
    """Take the block's remaining steps. False if it must pause.

    After a pause share.step is not 0, and the next call resumes there.
    """
    cdef const Plan* plan = &share.plan
    cdef const int64_t* sequences
    cdef Step step
    cdef int i
    if share.step == 0:
        share.visit, share.ended_lanes = 0, plan.ended_lanes
    while share.step < plan.step_count:
        step, sequences = plan.steps[share.step], plan.sequences + share.visit
        if step.carried < step.live:
            for i in range(layer.cell.state_count):
                if transposed:
                    begin_transposed_lanes(states[i], step, sequences)
                else:
                    begin_lanes(states[i], step, sequences)
        take_step(share, step)
        if step.endings:
            for i in range(layer.cell.state_count):
                if transposed:
                    end_transposed_lanes(states[i], step, sequences, share.ended_lanes)
                else:
                    end_lanes(states[i], step, sequences, share.ended_lanes)
        share.step += 1
        share.visit += step.live
        share.ended_lanes += step.endings
        share.odd_step = not share.odd_step
        if must_return(share.thread, step.live * layer.row_nanoseconds):
            return False
    share.step = 0
    return True


cdef inline void pass_over_empty(
    const Batch* batch, States entering, States leaving, Py_ssize_t size
) noexcept nogil:
    """Copy each empty sequence's entering state to its leaving one, since it never gets a lane."""
    cdef Py_ssize_t sequence
    if not leaving.data:
        return
    for sequence in range(batch.sequences):
        if length_of(batch, sequence) == 0:
            read_state(state_of(&leaving, sequence), &entering, sequence, size)
