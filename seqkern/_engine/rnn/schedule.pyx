"""Plans which rows a thread works on at each step.

A thread runs several sequences side by side, each in a lane, and refills a lane when its sequence
ends. So the batch is never reordered or padded, and threads never wait for each other.
"""

from seqkern._base.arena cimport reserve, round_up
from seqkern._base.platform cimport shared_add
from seqkern._engine.ragged.batch cimport first_row, is_mapped, length_of, sort_longest_first

# Enough rows to hide streaming the weights from the last cache; more only grow the scratch.
cdef Py_ssize_t MOST_LANES = 64


cdef void lay_out_queue(Queue* queue, Arena* arena, const Batch* batch) noexcept nogil:
    queue.batch = batch
    queue.order = NULL
    if batch.offsets:
        queue.order = <int64_t*>reserve(arena, 2 * batch.sequences * sizeof(int64_t))


cdef void fill_queue(Queue* queue, bint reverse, bint first_come) noexcept nogil:
    """Queue the sequences that have rows, longest first."""
    cdef const Batch* batch = queue.batch
    cdef int64_t* order = <int64_t*>queue.order
    queue.reverse, queue.first_come, queue.taken = reverse, first_come, 0
    queue.count = batch.sequences if batch.rows else 0
    if order:
        sort_longest_first(batch, order, order + batch.sequences)
        while queue.count and length_of(batch, order[queue.count - 1]) == 0:
            queue.count -= 1


cdef Py_ssize_t lanes_per_share(
    const Batch* batch, int shares, Py_ssize_t tile_rows
) noexcept nogil:
    """Choose as many lanes as stay full until the longest sequence ends.

    More would leave a tail of steps with few live lanes. Above MOST_LANES, the sequences go in
    several equal rounds. From one tile up, the number is rounded up to whole tiles.
    """
    cdef Py_ssize_t steps = max(1, batch.longest) * shares
    cdef Py_ssize_t full = max(1, (batch.rows + steps - 1) // steps)
    cdef Py_ssize_t rounds = (full + MOST_LANES - 1) // MOST_LANES
    cdef Py_ssize_t lanes = (full + rounds - 1) // rounds
    return lanes if lanes < tile_rows else round_up(lanes, tile_rows)


cdef void lay_out_plan(
    Plan* plan, Arena* arena, Py_ssize_t lanes, Py_ssize_t capacity
) noexcept nogil:
    plan.lanes, plan.capacity, plan.most_steps = lanes, capacity, capacity
    plan.next_row = <int64_t*>reserve(arena, lanes * sizeof(int64_t))
    plan.end_row = <int64_t*>reserve(arena, lanes * sizeof(int64_t))
    plan.owner = <int64_t*>reserve(arena, lanes * sizeof(int64_t))
    plan.steps = <Step*>reserve(arena, capacity * sizeof(Step))
    plan.rows = <int64_t*>reserve(arena, capacity * sizeof(int64_t))
    plan.unmapped_rows = <int64_t*>reserve(arena, capacity * sizeof(int64_t))
    plan.sequences = <int64_t*>reserve(arena, capacity * sizeof(int64_t))
    plan.ended_lanes = <int64_t*>reserve(arena, capacity * sizeof(int64_t))


cdef void begin_plan(Plan* plan, Queue* queue, int share, int shares) noexcept nogil:
    plan.queue, plan.share, plan.shares = queue, share, shares
    plan.dealt = plan.live = plan.claimed = plan.claim_stop = 0
    plan.allowance = queue.batch.rows // shares


cdef inline Py_ssize_t next_place(Plan* plan) noexcept nogil:
    """Return the place in the queue of this share's next sequence, or -1 if it has enough now."""
    # Claim a quarter of the lanes at once: threads still end together, and seldom touch `taken`.
    cdef Py_ssize_t claim = (plan.lanes + 3) // 4
    # The first sequences are always dealt, so that no thread takes all the longest. Dealing to
    # and fro evens out the totals.
    if plan.dealt < plan.lanes or plan.shares == 1 or not plan.queue.first_come:
        return plan.dealt * plan.shares + (
            plan.shares - 1 - plan.share if plan.dealt % 2 else plan.share
        )
    if plan.claimed == plan.claim_stop:
        if plan.allowance <= 0:
            return -1
        plan.claimed = plan.lanes * plan.shares + shared_add(&plan.queue.taken, claim)
        plan.claim_stop = plan.claimed + claim
    plan.claimed += 1
    return plan.claimed - 1


cdef inline void refill_lanes(Plan* plan) noexcept nogil:
    """Begin a sequence in each free lane, while the queue has any for this share."""
    cdef Queue* queue = plan.queue
    cdef Py_ssize_t place
    cdef int64_t sequence, first, stop
    while plan.live < plan.lanes and plan.dealt >= 0:
        place = next_place(plan)
        if place < 0:
            return
        if place >= queue.count:
            plan.dealt = -1
            return
        sequence = queue.order[place] if queue.order else place
        first, stop = first_row(queue.batch, sequence), first_row(queue.batch, sequence + 1)
        plan.owner[plan.live] = sequence
        plan.next_row[plan.live] = stop - 1 if queue.reverse else first
        plan.end_row[plan.live] = first - 1 if queue.reverse else stop
        plan.live += 1
        plan.dealt += 1
        plan.allowance -= stop - first


cdef bint plan_block(Plan* plan) noexcept nogil:
    """Plan as many steps as fit in a block. False when no work is left."""
    cdef int64_t direction = -1 if plan.queue.reverse else 1, row
    cdef int64_t* ended = plan.ended_lanes
    cdef Py_ssize_t carried, live, lane, endings, i, visits = 0
    plan.step_count = 0
    if plan.live == 0 and plan.allowance <= 0:
        # This thread is ahead of the others, so it takes on a little of their work.
        plan.allowance = 1 + plan.queue.batch.rows // (16 * plan.shares)
    while plan.step_count < plan.most_steps and (
        visits + (plan.live if plan.dealt < 0 else plan.lanes) <= plan.capacity
    ):
        carried = plan.live
        refill_lanes(plan)
        live, endings = plan.live, 0
        if live == 0:
            break
        # From the last lane down, so that a lane which fills a gap has not itself ended.
        for lane in range(live - 1, -1, -1):
            row = plan.next_row[lane]
            plan.unmapped_rows[visits + lane] = row
            plan.sequences[visits + lane] = plan.owner[lane]
            plan.next_row[lane] = row + direction
            ended[endings] = lane
            endings += row + direction == plan.end_row[lane]
        plan.steps[plan.step_count] = Step(live, carried, endings)
        plan.step_count += 1
        visits += live
        for i in range(endings):
            lane = ended[i]
            live -= 1
            plan.next_row[lane] = plan.next_row[live]
            plan.end_row[lane] = plan.end_row[live]
            plan.owner[lane] = plan.owner[live]
        plan.live = live
        ended += endings
    plan.visits = visits
    if is_mapped(plan.queue.batch):
        find_rows(plan, 0, plan.rows)
    else:
        plan.rows = plan.unmapped_rows
    return visits > 0


cdef void find_rows(const Plan* plan, int64_t shift, int64_t* rows) noexcept nogil:
    """List the caller's row that lies `shift` steps from each visit.

    Where that is outside the visit's sequence, it gives some other row of the batch.
    """
    cdef Batch batch = plan.queue.batch[0]
    cdef Py_ssize_t i
    cdef int64_t row, sequence
    for i in range(plan.visits):
        row, sequence = plan.unmapped_rows[i] + shift, plan.sequences[i]
        if batch.step_offsets:
            row = batch.step_offsets[max(0, row - batch.offsets[sequence])] + sequence
        elif batch.time_major:
            row = (row - sequence * batch.longest) * batch.sequences + sequence
        row = max(0, min(row, batch.rows - 1))
        rows[i] = batch.row_order[row] if batch.row_order else row
