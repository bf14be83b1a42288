from libc.stdint cimport int64_t

from seqkern._base.arena cimport CACHE_LINE, Arena
from seqkern._engine.ragged.batch cimport Batch

# The sequences that wait for a lane, longest first.
cdef struct Queue:
    const Batch* batch
    const int64_t* order  # NULL for the caller's order
    Py_ssize_t count  # of sequences that have rows
    bint reverse
    bint first_come  # share them out by demand, not by a fixed rule
    # Written by every thread, so it gets a cache line of its own.
    char gap_before[CACHE_LINE]
    int64_t taken  # places claimed so far, after those that were dealt
    char gap_after[CACHE_LINE]

# One time step of a block. Lanes [0, carried) go on; lanes [carried, live) begin a sequence.
cdef struct Step:
    Py_ssize_t live
    Py_ssize_t carried
    Py_ssize_t endings  # lanes whose sequence ends with this step

# One share's lanes, and the next few steps for them. A visit is one lane at one step.
cdef struct Plan:
    Queue* queue
    int share
    int shares
    Py_ssize_t dealt  # sequences begun so far, or -1 once the queue is empty
    Py_ssize_t claimed, claim_stop  # places in the queue that are ours but not begun
    Py_ssize_t allowance  # rows left of an even share
    Py_ssize_t lanes
    Py_ssize_t capacity  # visits in a block
    Py_ssize_t most_steps
    # per lane
    Py_ssize_t live
    int64_t* next_row  # counted as if sequences lay end to end
    int64_t* end_row  # one step past the sequence's last
    int64_t* owner  # the sequence in the lane
    # per step
    Py_ssize_t step_count
    Step* steps
    # per visit, step after step
    Py_ssize_t visits
    int64_t* rows  # in the caller's arrays
    int64_t* unmapped_rows  # as if sequences lay end to end
    int64_t* sequences
    # Per ended sequence, step after step: its lane, which the last live lane then moves into.
    int64_t* ended_lanes

cdef void lay_out_queue(Queue* queue, Arena* arena, const Batch* batch) noexcept nogil
cdef void fill_queue(Queue* queue, bint reverse, bint first_come) noexcept nogil
cdef Py_ssize_t lanes_per_share(
    const Batch* batch, int shares, Py_ssize_t tile_rows
) noexcept nogil
cdef void lay_out_plan(
    Plan* plan, Arena* arena, Py_ssize_t lanes, Py_ssize_t capacity
) noexcept nogil
cdef void begin_plan(Plan* plan, Queue* queue, int share, int shares) noexcept nogil
cdef bint plan_block(Plan* plan) noexcept nogil
cdef void find_rows(const Plan* plan, int64_t shift, int64_t* rows) noexcept nogil
