"""The GRU's gradients, by the forward pass's schedule run the other way.

After a block of steps, three products turn its gate gradients into those of x and the weights,
while they are still in the cache. Sequences are dealt by a fixed rule and the threads' sums are
added in order, so a run repeats to the bit.
"""

from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset

from seqkern._loops.crew cimport (
    Hand,
    Staff,
    choose_staff,
    join,
    lay_out_staff,
    multiply_together,
    next_block,
    scratch_of,
)
from seqkern._loops.gru_layer cimport nanoseconds_per_row
from seqkern._loops.matmul cimport (
    FEW_ROWS,
    Matrix,
    fill_matrix,
    lay_out_matrix,
    multiply,
    plain_product,
)
from seqkern._loops.memory cimport CACHE_LINE, OUT_OF_MEMORY, Arena, allocate, reserve, round_up
from seqkern._loops.platform cimport flush_subnormals, set_float_mode
from seqkern._loops.rows cimport copy_rows, put_rows, take_rows
from seqkern._loops.schedule cimport Plan, Step, fill_queue, find_rows, lay_out_plan
from seqkern._loops.states cimport LaneStates, begin_lanes, end_lanes, pass_over_empty, read_state
from seqkern._loops.threads cimport Member, keep_going, meet_at_last, run_team
from seqkern._simd.table cimport LANE_SLOTS, MIXED, STATE, BackStep, Kernels, Product, Strided

# Rows per block: each block reads and writes all the weight gradients once.
cdef Py_ssize_t BLOCK_ROWS = 192
# Gate columns per product: they stay in the cache while the panels pass over them.
cdef Py_ssize_t GATE_BAND = 48
# A thread that works alone has its own weight gradients, which cost about this many rows to add.
cdef Py_ssize_t LEAST_ROWS = 48

cdef struct Job:
    const Backward* run
    Staff staff
    Matrix input  # these three are the forward pass's matrices, transposed
    Matrix recurrent
    Matrix candidate
    char* zeros

# One thread's part of a weight gradient, with rows padded to whole vectors.
cdef struct Partial:
    char* data
    Py_ssize_t stride
    Py_ssize_t width  # in numbers, without padding

cdef struct Worker:
    const Job* job
    const Backward* run
    const Kernels* kernels
    Hand hand
    Py_ssize_t slot  # bytes in a padded state
    Py_ssize_t state_bytes
    char* lanes  # per lane: the state's gradient, and that of r * h
    # per visit
    char* grad_y
    int64_t* earlier_rows
    char* previous
    char* gates
    Py_ssize_t gate_stride
    char* rows  # x, r * h or the gradient of x, as each product needs
    Py_ssize_t row_stride
    char* panels
    # sums
    bint* started  # whether the partial sums hold anything
    Partial input_sums
    Partial recurrent_sums
    char* block_bias_sums
    char* bias_sums  # reset, update, the candidate's input, the candidate's recurrent term


cdef Partial lay_out_partial(
    const Worker* w, Arena* arena, Py_ssize_t width, char* result, bint first_member
) noexcept nogil:
    cdef Py_ssize_t stride = round_up(width, w.kernels.lanes) * w.kernels.itemsize
    cdef char* data = reserve(arena, 3 * w.run.layer.rule.hidden * stride)
    if first_member and width % w.kernels.lanes == 0:
        data = result
    return Partial(data, stride, width)


cdef void lay_out_worker(Worker* w, Arena* arena, const Job* job, bint first_member) noexcept nogil:
    cdef const Layer* layer = job.run.layer
    cdef Py_ssize_t size = layer.kernels.itemsize, capacity = job.staff.capacity
    w.job, w.run, w.kernels = job, job.run, layer.kernels
    w.slot, w.state_bytes = layer.rule.padded * size, layer.rule.hidden * size
    w.row_stride = max(w.slot, round_up(layer.input.panels.depth, w.kernels.lanes) * size)
    # An odd number of lines, or a column of these rows would crowd a few sets of the cache.
    w.gate_stride = round_up(6 * w.slot + 2 * w.kernels.lanes * size, CACHE_LINE) | CACHE_LINE
    w.started = <bint*>reserve(arena, sizeof(bint))
    w.input_sums = lay_out_partial(
        w, arena, layer.input.panels.depth, w.run.grad_weight_ih, first_member
    )
    w.recurrent_sums = lay_out_partial(
        w, arena, layer.rule.hidden, w.run.grad_weight_hh, first_member
    )
    w.bias_sums = reserve(arena, 4 * w.slot)
    w.block_bias_sums = reserve(arena, 4 * w.slot)
    lay_out_plan(&w.hand.plan, arena, job.staff.lanes, capacity)
    w.lanes = reserve(arena, job.staff.lanes * 2 * w.slot)
    w.grad_y = reserve(arena, capacity * w.slot)
    w.earlier_rows = <int64_t*>reserve(arena, capacity * sizeof(int64_t))
    w.previous = reserve(arena, capacity * w.slot)
    w.gates = reserve(arena, capacity * w.gate_stride)
    w.rows = reserve(arena, capacity * w.row_stride)
    w.panels = reserve(arena, capacity * w.row_stride)


cdef void gather_block(Worker* w) noexcept nogil:
    """Fetch each visit's output gradient, and the state that its step began with."""
    cdef const Plan* plan = &w.hand.plan
    cdef const int64_t* ended = plan.ended_lanes
    cdef Py_ssize_t stride = LANE_SLOTS * w.state_bytes, first = 0, index, i
    find_rows(plan, 1 if w.run.layer.reverse else -1, w.earlier_rows)
    if w.run.grad_y:
        take_rows(w.grad_y, w.slot, w.run.grad_y, w.run.grad_y_stride, plan.rows, plan.visits,
                  w.state_bytes, True)
    take_rows(w.previous, w.slot, w.run.saved + STATE * w.state_bytes, stride, w.earlier_rows,
              plan.visits, w.state_bytes, True)
    for index in range(plan.step_count):
        for i in range(plan.steps[index].endings):
            read_state(w.previous + (first + ended[i]) * w.slot, w.run.initial,
                       plan.sequences[first + ended[i]], w.state_bytes)
        ended, first = ended + plan.steps[index].endings, first + plan.steps[index].live


cdef inline char* recurrent_gates(const Worker* w, char* gates) noexcept nogil:
    """The gradients of U h + c, which differ from those of W x + b only if reset_after."""
    if w.run.layer.rule.reset_after:
        return gates + 3 * w.slot + w.kernels.lanes * w.kernels.itemsize
    return gates


cdef inline void retreat(Worker* w, Py_ssize_t visit, Py_ssize_t live, bint last) noexcept nogil:
    """One GRU step, backwards. After the `last`, nothing reads the states' gradients."""
    cdef const Job* job = w.job
    cdef char* gates = w.gates + visit * w.gate_stride
    cdef BackStep step = BackStep(
        live, w.run.saved, w.hand.plan.rows + visit, w.hand.plan.visits - visit,
        w.grad_y + visit * w.slot, w.previous + visit * w.slot, w.lanes, gates, w.gate_stride,
        w.block_bias_sums,
    )
    if not w.run.layer.rule.reset_after:
        w.kernels.step_back(&w.run.layer.rule, &step, True)
        multiply_together(&w.hand, &job.candidate, plain_product(
            &job.candidate, gates, w.gate_stride, live, job.zeros, 0, w.lanes + w.slot, 2 * w.slot
        ))
    w.kernels.step_back(&w.run.layer.rule, &step, False)
    if last:
        return
    multiply_together(&w.hand, &job.recurrent, plain_product(
        &job.recurrent, recurrent_gates(w, gates), w.gate_stride, live, w.lanes, 2 * w.slot,
        w.lanes, 2 * w.slot,
    ))


cdef void take_steps(Worker* w) noexcept nogil:
    cdef const Plan* plan = &w.hand.plan
    cdef LaneStates lanes = LaneStates(w.lanes, 2 * w.slot, w.state_bytes, w.slot)
    cdef States results = w.run.grad_initial
    cdef const int64_t* ended = plan.ended_lanes
    cdef Py_ssize_t visit = 0, index
    cdef Step step
    if not w.hand.writes:
        results.data = NULL
    # Summing by block first keeps the rounding error of a long batch small.
    memset(w.block_bias_sums, 0, 4 * w.slot)
    for index in range(plan.step_count):
        step = plan.steps[index]
        begin_lanes(lanes, step, plan.sequences + visit, w.run.grad_final)
        retreat(w, visit, step.live, step.endings == step.live and not w.run.grad_initial.data)
        end_lanes(lanes, step, plan.sequences + visit, ended, results)
        ended, visit, w.hand.odd_step = ended + step.endings, visit + step.live, not w.hand.odd_step
    w.kernels.add_to_row(w.bias_sums, w.block_bias_sums, 4 * w.run.layer.rule.padded)


cdef inline Py_ssize_t share(const Worker* w, Py_ssize_t count, int edge) noexcept nogil:
    """Where this thread's part of `count` items begins (edge 0) or ends (edge 1)."""
    if w.job.staff.crew:
        return count * (w.hand.me.index + edge) // w.hand.me.count
    return count * edge


cdef void add_outer_products(
    Worker* w, Partial sums, const char* gates, Py_ssize_t first, Py_ssize_t count,
    const char* rows, Py_ssize_t row_stride,
) noexcept nogil:
    """sums[first : first + count] += gates[:, first : first + count].T @ rows"""
    cdef Py_ssize_t size = w.kernels.itemsize
    cdef Py_ssize_t low = first + share(w, count, 0), high = first + share(w, count, 1)
    cdef Product product
    cdef Arena arena = Arena(NULL, <size_t>w.panels)
    cdef Strided source = Strided(rows, row_stride, size)
    cdef Matrix matrix
    lay_out_matrix(&matrix, &arena, w.kernels, w.hand.plan.visits, sums.width, 1, False)
    fill_matrix(&matrix, &source, False)
    while low < high:
        product = plain_product(
            &matrix, gates + low * size, size, min(GATE_BAND, high - low), w.job.zeros, 0,
            sums.data + low * sums.stride, sums.stride,
        )
        product.left_step, product.add_to_out = w.gate_stride, w.started[0]
        multiply(&matrix, &product)
        low += GATE_BAND


cdef void finish_block(Worker* w) noexcept nogil:
    cdef const Backward* run = w.run
    cdef const int64_t* rows = w.hand.plan.rows
    cdef Py_ssize_t visits = w.hand.plan.visits, hidden = run.layer.rule.hidden
    cdef Py_ssize_t x_bytes = w.input_sums.width * w.kernels.itemsize, low = share(w, visits, 0)
    cdef Product product
    if run.grad_x:
        product = plain_product(
            &w.job.input, w.gates + low * w.gate_stride, w.gate_stride, share(w, visits, 1) - low,
            w.job.zeros, 0, w.rows, w.row_stride,
        )
        multiply(&w.job.input, &product)
        put_rows(run.grad_x, x_bytes, rows + low, w.rows, w.row_stride, product.rows, x_bytes, True)
    take_rows(w.rows, w.row_stride, run.x, x_bytes, rows, visits, x_bytes, True)
    add_outer_products(w, w.input_sums, w.gates, 0, 3 * hidden, w.rows, w.row_stride)
    add_outer_products(w, w.recurrent_sums, recurrent_gates(w, w.gates), 0,
                       w.job.recurrent.panels.depth, w.previous, w.slot)
    if not run.layer.rule.reset_after:
        take_rows(w.rows, w.row_stride, run.saved + MIXED * w.state_bytes,
                  LANE_SLOTS * w.state_bytes, rows, visits, w.state_bytes, True)
        add_outer_products(w, w.recurrent_sums, w.gates, 2 * hidden, hidden, w.rows, w.row_stride)
    w.started[0] = True


cdef Worker worker_of(const Job* job, int member) noexcept nogil:
    cdef Arena arena = scratch_of(&job.staff, member)
    cdef Worker w
    lay_out_worker(&w, &arena, job, member == 0)
    return w


cdef void collect(
    const Worker* w, char* result, Partial part, bint started, bint first_member
) noexcept nogil:
    """Bring this thread's rows of one member's partial sums into the result."""
    cdef Py_ssize_t count = 3 * w.run.layer.rule.hidden, size = part.width * w.kernels.itemsize
    cdef Py_ssize_t low = count * w.hand.me.index // w.hand.me.count, row
    cdef Py_ssize_t high = count * (w.hand.me.index + 1) // w.hand.me.count
    if not started:
        if first_member:
            memset(result + low * size, 0, (high - low) * size)
    elif not first_member:
        for row in range(low, high):
            w.kernels.add_to_row(result + row * size, part.data + row * part.stride, part.width)
    elif part.data != result:
        copy_rows(result + low * size, size, part.data + low * part.stride, part.stride, high - low,
                  size)


cdef void add_up_members(Worker* w) noexcept nogil:
    cdef Worker other
    cdef int member
    cdef Py_ssize_t size = w.state_bytes, gate, slot
    for member in range(1 if w.job.staff.crew else w.job.staff.threads):
        other = worker_of(w.job, member)
        collect(w, w.run.grad_weight_ih, other.input_sums, other.started[0], member == 0)
        collect(w, w.run.grad_weight_hh, other.recurrent_sums, other.started[0], member == 0)
        if w.hand.me.index == 0 and member:
            w.kernels.add_to_row(w.bias_sums, other.bias_sums, 4 * w.run.layer.rule.padded)
    for gate in range(3 if w.hand.me.index == 0 else 0):
        slot = 3 if gate == 2 and w.run.layer.rule.reset_after else gate
        memcpy(w.run.grad_bias_ih + gate * size, w.bias_sums + gate * w.slot, size)
        memcpy(w.run.grad_bias_hh + gate * size, w.bias_sums + slot * w.slot, size)


cdef void work_on_share(Job* job, Member* me, int share) noexcept nogil:
    cdef Worker w = worker_of(job, share), leader
    if job.staff.crew:  # its members fill different rows of one sum
        leader = worker_of(job, 0)
        w.input_sums, w.recurrent_sums = leader.input_sums, leader.recurrent_sums
    join(&w.hand, &job.staff, me, share, job.staff.threads)
    w.started[0] = False
    memset(w.bias_sums, 0, 4 * w.slot)
    memset(w.grad_y, 0, job.staff.capacity * w.slot)
    memset(w.previous, 0, job.staff.capacity * w.slot)
    while next_block(&w.hand):
        gather_block(&w)
        take_steps(&w)
        finish_block(&w)


cdef void work(void* task, Member* me) noexcept nogil:
    cdef Job* job = <Job*>task
    cdef Worker w = worker_of(job, me.index)
    cdef uint64_t mode = flush_subnormals()
    cdef int share = me.index
    # The shares stay the same if fewer threads came, and so do the bits.
    while share < (me.count if job.staff.crew else job.staff.threads):
        work_on_share(job, me, share)
        share += me.count
    meet_at_last(me)
    if keep_going(me, 0):
        w.hand.me = me
        add_up_members(&w)
    set_float_mode(mode)


cdef void lay_out_job(Job* job, Arena* arena) noexcept nogil:
    cdef const Layer* layer = job.run.layer
    cdef Py_ssize_t hidden = layer.rule.hidden, inputs = layer.input.panels.depth
    cdef bint few_rows = job.run.batch.rows <= FEW_ROWS
    cdef Arena one_thread = Arena(NULL, 0)
    cdef Worker w
    lay_out_worker(&w, &one_thread, job, False)
    lay_out_staff(&job.staff, arena, layer, &job.run.batch, one_thread.position)
    lay_out_matrix(&job.input, arena, w.kernels, 3 * hidden, inputs if job.run.grad_x else 0, 1,
                   few_rows)
    lay_out_matrix(&job.recurrent, arena, w.kernels, (2 + layer.rule.reset_after) * hidden, hidden,
                   1, few_rows)
    lay_out_matrix(&job.candidate, arena, w.kernels, hidden,
                   0 if layer.rule.reset_after else hidden, 1, few_rows)
    job.zeros = reserve(arena, w.row_stride)
    if arena.allocation:
        memset(job.zeros, 0, w.row_stride)


cdef void fill_from_rows(Matrix* matrix, const char* weight) noexcept nogil:
    cdef Py_ssize_t size = matrix.kernels.itemsize
    cdef Strided source = Strided(weight, matrix.width * size, size)
    fill_matrix(matrix, &source, True)


cdef Status run_backward(const Backward* run) noexcept nogil:
    cdef Job job
    cdef Arena arena = Arena(NULL, 0)
    cdef Py_ssize_t hidden = run.layer.rule.hidden, size = hidden * run.layer.kernels.itemsize
    job.run = run
    choose_staff(&job.staff, run.layer, &run.batch, 2 * nanoseconds_per_row(run.layer), BLOCK_ROWS,
                 LEAST_ROWS)
    lay_out_job(&job, &arena)
    if not allocate(&arena):
        return OUT_OF_MEMORY
    lay_out_job(&job, &arena)
    fill_from_rows(&job.input, run.weight_ih)
    if run.batch.longest > 1 or run.grad_initial.data:
        fill_from_rows(&job.recurrent, run.weight_hh)
    fill_from_rows(&job.candidate, run.weight_hh + 2 * hidden * size)
    fill_queue(&job.staff.queue, not run.layer.reverse, False)
    pass_over_empty(&run.batch, run.grad_final, run.grad_initial, size)
    cdef Status status = run_team(work, &job, job.staff.threads)
    free(arena.allocation)
    return status
