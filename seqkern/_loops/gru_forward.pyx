"""The GRU engine: every forward pass and every Paddle operator ends here.

Each thread plans a block of steps, projects all the block's inputs in one product, and then takes
the steps.
"""

from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free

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
from seqkern._loops.gru_layer cimport FEATURES, TOKENS, layer_workspace, nanoseconds_per_row
from seqkern._loops.indices cimport Indices, index_at
from seqkern._loops.matmul cimport Matrix, plain_product
from seqkern._loops.memory cimport OUT_OF_MEMORY, Arena, allocate, reserve
from seqkern._loops.platform cimport flush_subnormals, set_float_mode
from seqkern._loops.rows cimport copy_rows, put_rows, take_rows
from seqkern._loops.schedule cimport Plan, Step, fill_queue, lay_out_plan
from seqkern._loops.states cimport LaneStates, begin_lanes, end_lanes, from_layer, pass_over_empty
from seqkern._loops.threads cimport Member, run_team
from seqkern._simd.table cimport CANDIDATE, LANE_SLOTS, MIXED, STATE, Product

# Rows to project at once: enough to repay fetching the input weights.
cdef Py_ssize_t BLOCK_ROWS = 64

cdef struct Job:
    const Forward* run
    Staff staff

cdef struct Worker:
    const Forward* run
    Hand hand
    Py_ssize_t slot  # bytes in one slot of a lane
    Py_ssize_t state_bytes  # the same, without padding
    char* inputs  # per visit: a row of x or a token, then the state of each layer in turn
    Py_ssize_t input_stride
    char* projected  # per visit
    Py_ssize_t projected_stride
    char* lanes  # per layer
    char* workspace


cdef void lay_out_worker(Worker* w, Arena* arena, const Job* job) noexcept nogil:
    cdef const Layer* layer = job.run.layers
    cdef Py_ssize_t workspace = 0, depth
    for depth in range(job.run.layer_count):
        workspace = max(workspace, layer_workspace(&layer[depth], job.staff.capacity))
    w.workspace = reserve(arena, workspace)
    w.run = job.run
    w.slot = layer.rule.padded * layer.kernels.itemsize
    w.state_bytes = layer.rule.hidden * layer.kernels.itemsize
    w.input_stride = max(layer.input.panels.depth * layer.kernels.itemsize, w.slot, 8)
    lay_out_plan(&w.hand.plan, arena, job.staff.lanes, job.staff.capacity)
    w.inputs = reserve(arena, job.staff.capacity * w.input_stride)
    w.projected_stride = layer.rule.projected_width * layer.kernels.itemsize
    # The last gate's last vector may be read past the last row.
    w.projected = reserve(arena, job.staff.capacity * w.projected_stride + w.slot)
    w.lanes = reserve(arena, job.run.layer_count * job.staff.lanes * LANE_SLOTS * w.slot)


cdef inline void affine(
    Worker* w, const Matrix* matrix, const char* bias, const char* left, Py_ssize_t left_stride,
    Py_ssize_t rows, char* out, Py_ssize_t out_stride,
) noexcept nogil:
    """out = bias + left @ matrix."""
    cdef Product product = plain_product(matrix, left, left_stride, rows, bias, 0, out, out_stride)
    product.workspace = w.workspace
    multiply_together(&w.hand, matrix, product)


cdef void project_inputs(Worker* w, const Layer* layer) noexcept nogil:
    """Fill w.projected with W x + b for every visit of the block."""
    cdef const Forward* run = w.run
    cdef const int64_t* rows = w.hand.plan.rows
    cdef Py_ssize_t visits = w.hand.plan.visits, stride = w.projected_stride, i
    cdef int64_t* tokens = <int64_t*>w.inputs
    if layer.feed == FEATURES:
        if layer == run.layers:
            take_rows(w.inputs, w.input_stride, run.x, run.x_stride, rows, visits,
                      layer.input.panels.depth * layer.kernels.itemsize, True)
        affine(w, &layer.input, layer.input_bias, w.inputs, w.input_stride, visits,
               w.projected, stride)
    elif layer.feed == TOKENS:
        for i in range(visits):
            tokens[i] = index_at(Indices(run.x, run.x_stride == 8), rows[i])
        take_rows(w.projected, stride, layer.table, stride, tokens, visits, stride, True)
    else:
        take_rows(w.projected, stride, run.x, run.x_stride, rows, visits, run.x_stride, True)


cdef inline void advance(
    Worker* w, const Layer* layer, const char* projected, char* lanes, Py_ssize_t live,
    Py_ssize_t nonzero,
) noexcept nogil:
    """One GRU step. Lanes from `nonzero` on have a zero state, so their products are the bias."""
    cdef Py_ssize_t stride = LANE_SLOTS * w.slot
    cdef const char* candidate_bias = layer.recurrent_bias + 2 * w.slot
    # U h + c
    affine(w, &layer.recurrent, layer.recurrent_bias, lanes + STATE * w.slot, stride, nonzero,
           lanes, stride)
    if nonzero < live:
        copy_rows(lanes + nonzero * stride, stride, layer.recurrent_bias, 0, live - nonzero,
                  3 * w.slot)
    # r, z = f(W x + b + U h + c)
    layer.kernels.open_gates(&layer.rule, projected, lanes, live)
    if not layer.rule.reset_after:
        # Un (r * h) + cn
        affine(w, &layer.candidate, candidate_bias, lanes + MIXED * w.slot, stride, live,
               lanes + CANDIDATE * w.slot, stride)
    # n = g(Wn x + bn + its recurrent term), and h = z * h + (1 - z) * n
    layer.kernels.update_state(&layer.rule, projected, lanes, live)


cdef inline void write_rows(
    Worker* w, const char* lanes, const int64_t* rows, Py_ssize_t live
) noexcept nogil:
    cdef const Forward* run = w.run
    cdef Py_ssize_t stride = LANE_SLOTS * w.slot, size = w.state_bytes, slot
    if run.y:
        put_rows(run.y, run.y_stride, rows, lanes + STATE * w.slot, stride, live, size, True)
    if run.saved and size == w.slot:
        put_rows(run.saved, stride, rows, lanes, stride, live, stride, True)
    elif run.saved:
        for slot in range(LANE_SLOTS):
            put_rows(run.saved + slot * size, LANE_SLOTS * size, rows, lanes + slot * w.slot,
                     stride, live, size, True)


cdef void take_steps(Worker* w, Py_ssize_t depth) noexcept nogil:
    """Run layer number `depth` through the block."""
    cdef const Layer* layer = &w.run.layers[depth]
    cdef const Plan* plan = &w.hand.plan
    cdef Py_ssize_t stride = LANE_SLOTS * w.slot, visit = 0, index
    cdef char* lanes = w.lanes + depth * plan.lanes * stride
    cdef LaneStates states = LaneStates(lanes + STATE * w.slot, stride, w.state_bytes, w.slot)
    cdef States initial = from_layer(w.run.initial, depth), final = from_layer(w.run.final, depth)
    cdef const int64_t* ended = plan.ended_lanes
    # Zero times an infinite weight is NaN, which skipping the product would hide.
    cdef bint skip_zeros = initial.data == NULL and layer.recurrent.finite
    cdef Step step
    if not w.hand.writes:
        final.data = NULL
    for index in range(plan.step_count):
        step = plan.steps[index]
        begin_lanes(states, step, plan.sequences + visit, initial)
        advance(w, layer, w.projected + visit * w.projected_stride, lanes, step.live,
                step.carried if skip_zeros else step.live)
        if depth + 1 < w.run.layer_count:
            copy_rows(w.inputs + visit * w.input_stride, w.input_stride, states.data, stride,
                      step.live, w.state_bytes)
        elif w.hand.writes:
            write_rows(w, lanes, plan.rows + visit, step.live)
        end_lanes(states, step, plan.sequences + visit, ended, final)
        ended, visit, w.hand.odd_step = ended + step.endings, visit + step.live, not w.hand.odd_step


cdef void work(void* task, Member* me) noexcept nogil:
    cdef Job* job = <Job*>task
    cdef const Layer* layers = job.run.layers
    cdef Arena arena = scratch_of(&job.staff, me.index)
    cdef Worker w
    cdef Py_ssize_t depth
    cdef uint64_t mode = flush_subnormals()
    lay_out_worker(&w, &arena, job)
    join(&w.hand, &job.staff, me, me.index, me.count)
    while next_block(&w.hand):
        for depth in range(job.run.layer_count):
            project_inputs(&w, &layers[depth])
            take_steps(&w, depth)
    set_float_mode(mode)


cdef Status run_forward(const Forward* run) noexcept nogil:
    cdef Job job
    cdef Worker w
    cdef Arena arena = Arena(NULL, 0), one_thread = Arena(NULL, 0)
    cdef double row_nanoseconds = 0
    cdef Py_ssize_t depth
    for depth in range(run.layer_count):
        row_nanoseconds += nanoseconds_per_row(&run.layers[depth])
    job.run = run
    choose_staff(&job.staff, run.layers, &run.batch, row_nanoseconds, BLOCK_ROWS, 1)
    lay_out_worker(&w, &one_thread, &job)
    lay_out_staff(&job.staff, &arena, run.layers, &run.batch, one_thread.position)
    if not allocate(&arena):
        return OUT_OF_MEMORY
    lay_out_staff(&job.staff, &arena, run.layers, &run.batch, one_thread.position)
    fill_queue(&job.staff.queue, run.layers.reverse, True)
    if job.staff.queue.count < run.batch.sequences:
        for depth in range(run.layer_count):
            pass_over_empty(&run.batch, from_layer(run.initial, depth),
                            from_layer(run.final, depth), w.state_bytes)
    cdef Status status = run_team(work, &job, job.staff.threads)
    free(arena.allocation)
    return status
