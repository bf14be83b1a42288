"""The GRU engine: every inference call and every Paddle operator ends here.

Each thread plans a block of steps, projects all the block's inputs in one product, and then takes
the steps. When there are too few sequences to share out, the threads form a crew instead: all
follow the same plan, and each computes some columns of every product.
"""

from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memset

from seqkern._loops.batch cimport length_of
from seqkern._loops.gru_layer cimport FEATURES, TOKENS, nanoseconds_per_row
from seqkern._loops.indices cimport Indices, index_at
from seqkern._loops.matmul cimport Matrix, multiply
from seqkern._loops.memory cimport OUT_OF_MEMORY, Arena, allocate, reserve
from seqkern._loops.platform cimport FLUSH_SUBNORMALS, get_float_mode, set_float_mode
from seqkern._loops.rows cimport copy_row, copy_rows, put_rows, take_rows
from seqkern._loops.schedule cimport (
    Plan,
    Queue,
    Step,
    begin_plan,
    fill_queue,
    lanes_per_thread,
    lay_out_plan,
    lay_out_queue,
    plan_block,
)
from seqkern._loops.threads cimport Member, keep_going, meet, run_team, team_size
from seqkern._simd.table cimport CANDIDATE, LANE_SLOTS, MIXED, STATE, Product

# Rows to project at once: enough to repay fetching the input weights.
cdef Py_ssize_t BLOCK_ROWS = 64
# A crew member's least share of the recurrent weights: it must take longer than a meeting.
cdef Py_ssize_t CREW_SHARE_BYTES = 96 * 1024
# With more members, the exchange of results outweighs the smaller shares.
cdef Py_ssize_t LARGEST_CREW = 8
# With this many lanes each, threads run near the peak on their own.
cdef Py_ssize_t LANES_TO_WORK_ALONE = 3

cdef struct Job:
    const Forward* forward
    Queue queue
    Py_ssize_t lanes
    Py_ssize_t capacity
    double row_nanoseconds
    bint crew
    char* exchange[2]  # a crew's results; two, so that one meeting per product is enough
    char* scratch
    Py_ssize_t scratch_bytes  # per thread

cdef struct Worker:
    Job* job
    Member* me
    Plan plan
    bint writes  # in a crew, only one member writes the outputs
    bint odd_step
    Py_ssize_t slot  # bytes in one slot of a lane
    Py_ssize_t state_bytes  # the same, without padding
    char* inputs  # per visit: a row of x, then the state of each layer in turn
    Py_ssize_t input_stride
    char* projected  # per visit
    char* lanes  # per layer


cdef void lay_out_worker(Worker* w, Arena* arena, Job* job) noexcept nogil:
    cdef const Layer* layer = job.forward.layers
    w.job = job
    w.slot = layer.rule.padded * layer.kernels.itemsize
    w.state_bytes = layer.rule.hidden * layer.kernels.itemsize
    w.input_stride = max(layer.input.panels.depth * layer.kernels.itemsize, w.slot, 8)
    lay_out_plan(&w.plan, arena, job.lanes, job.capacity)
    w.inputs = reserve(arena, job.capacity * w.input_stride)
    w.projected = reserve(arena, job.capacity * 3 * w.slot)
    w.lanes = reserve(arena, job.forward.layer_count * job.lanes * LANE_SLOTS * w.slot)


cdef void affine(
    Worker* w, const Matrix* matrix, const char* bias, const char* left, Py_ssize_t left_stride,
    Py_ssize_t rows, char* out, Py_ssize_t out_stride,
) noexcept nogil:
    """out = bias + left @ matrix."""
    cdef Py_ssize_t columns = matrix.panels.columns, panel = matrix.kernels.panel_columns, panels
    # Turning round at each step begins with the weights that are still in the cache.
    cdef Product p = Product(
        left, left_stride, rows, bias, 0, out, out_stride, 0, columns, w.odd_step
    )
    if not w.job.crew:
        multiply(matrix, &p)
        return
    panels = (columns + panel - 1) // panel
    p.first = panels * w.me.index // w.me.count * panel
    p.stop = min(columns, panels * (w.me.index + 1) // w.me.count * panel)
    p.out = w.job.exchange[w.me.meetings % 2]
    p.out_stride = columns * matrix.kernels.itemsize
    multiply(matrix, &p)
    meet(w.me)
    copy_rows(out, out_stride, p.out, p.out_stride, rows, p.out_stride)


cdef void project_inputs(Worker* w, const Layer* layer) noexcept nogil:
    """Fill w.projected with W x + b for every visit of the block."""
    cdef const Forward* run = w.job.forward
    cdef Py_ssize_t visits = w.plan.visits, stride = 3 * w.slot, gate, i
    cdef int64_t* tokens = <int64_t*>w.inputs
    if layer.feed == FEATURES:
        if layer == run.layers:
            take_rows(w.inputs, w.input_stride, run.x, run.x_stride, w.plan.rows, visits,
                      layer.input.panels.depth * layer.kernels.itemsize, True)
        affine(w, &layer.input, layer.input_bias, w.inputs, w.input_stride, visits,
               w.projected, stride)
    elif layer.feed == TOKENS:
        for i in range(visits):
            tokens[i] = index_at(Indices(run.x, run.x_stride == 8), w.plan.rows[i])
        take_rows(w.projected, stride, layer.table, stride, tokens, visits, stride, True)
    else:
        for gate in range(3):
            take_rows(w.projected + gate * w.slot, stride,
                      run.x + (1 - gate if gate < 2 else 2) * w.state_bytes, run.x_stride,
                      w.plan.rows, visits, w.state_bytes, True)


cdef inline void advance(
    Worker* w, const Layer* layer, const char* projected, char* lanes, Py_ssize_t live,
    Py_ssize_t nonzero,
) noexcept nogil:
    """One GRU step. Lanes from `nonzero` on have a zero state, so their products are the bias."""
    cdef Py_ssize_t stride = LANE_SLOTS * w.slot
    cdef const char* candidate_bias = layer.recurrent_bias + 2 * w.slot
    affine(w, &layer.recurrent, layer.recurrent_bias, lanes + STATE * w.slot, stride, nonzero,
           lanes, stride)
    if nonzero < live:
        copy_rows(lanes + nonzero * stride, stride, layer.recurrent_bias, 0, live - nonzero,
                  3 * w.slot)
    layer.kernels.open_gates(&layer.rule, projected, lanes, live)
    if not layer.rule.reset_after:
        affine(w, &layer.candidate, candidate_bias, lanes + MIXED * w.slot, stride, live,
               lanes + CANDIDATE * w.slot, stride)
    layer.kernels.update_state(&layer.rule, projected, lanes, live)


cdef inline char* state_at(States states, Py_ssize_t layer, int64_t sequence) noexcept nogil:
    return states.data + layer * states.layer_stride + sequence * states.stride


cdef void take_steps(Worker* w, Py_ssize_t depth) noexcept nogil:
    """Run layer number `depth` through the block."""
    cdef const Forward* run = w.job.forward
    cdef const Layer* layer = &run.layers[depth]
    cdef Py_ssize_t stride = LANE_SLOTS * w.slot, visit = 0, index, lane, live, i
    cdef char* lanes = w.lanes + depth * w.job.lanes * stride
    cdef char* states = lanes + STATE * w.slot
    cdef const int64_t* ended = w.plan.ended_lanes
    cdef const int64_t* sequences
    # Zero times an infinite weight is NaN, which skipping the product would hide.
    cdef bint skip_zeros = run.initial.data == NULL and layer.recurrent.finite
    cdef Step step
    for index in range(w.plan.step_count):
        step = w.plan.steps[index]
        live, sequences = step.live, w.plan.sequences + visit
        for lane in range(step.carried, live):
            memset(states + lane * stride, 0, w.slot)
            if run.initial.data:
                copy_row(states + lane * stride, state_at(run.initial, depth, sequences[lane]),
                         w.state_bytes)
        advance(w, layer, w.projected + visit * 3 * w.slot, lanes, live,
                step.carried if skip_zeros else live)
        w.odd_step = not w.odd_step
        if depth + 1 < run.layer_count:
            copy_rows(w.inputs + visit * w.input_stride, w.input_stride, states, stride, live,
                      w.state_bytes)
        elif w.writes:
            write_rows(w, lanes, w.plan.rows + visit, live)
        for i in range(step.endings):
            lane = ended[i]
            live -= 1
            if run.final.data and w.writes:
                copy_row(state_at(run.final, depth, sequences[lane]), states + lane * stride,
                         w.state_bytes)
            if lane != live:
                copy_row(states + lane * stride, states + live * stride, w.slot)
        ended += step.endings
        visit += step.live


cdef inline void write_rows(
    Worker* w, const char* lanes, const int64_t* rows, Py_ssize_t live
) noexcept nogil:
    cdef const Forward* run = w.job.forward
    cdef Py_ssize_t stride = LANE_SLOTS * w.slot, slot
    if run.y:
        put_rows(run.y, run.y_stride, rows, lanes + STATE * w.slot, stride, live, w.state_bytes,
                 True)
    if run.saved:
        for slot in range(LANE_SLOTS):
            put_rows(run.saved + slot * w.state_bytes, LANE_SLOTS * w.state_bytes, rows,
                     lanes + slot * w.slot, stride, live, w.state_bytes, True)


cdef bint all_keep_going(Worker* w) noexcept nogil:
    cdef double nanoseconds = w.plan.visits * w.job.row_nanoseconds
    if not w.job.crew:
        return keep_going(w.me, nanoseconds)
    # A crew must stop at the same block, so the others look only after the caller has.
    cdef bint going = w.me.index != 0 or keep_going(w.me, nanoseconds)
    meet(w.me)
    return going and (w.me.index == 0 or keep_going(w.me, 0))


cdef void work(void* task, Member* me) noexcept nogil:
    cdef Job* job = <Job*>task
    cdef const Layer* layers = job.forward.layers
    cdef Arena arena = Arena(NULL, <size_t>(job.scratch + me.index * job.scratch_bytes))
    cdef Worker w
    cdef Py_ssize_t depth
    # A decaying state would otherwise slow some CPUs a hundredfold.
    cdef uint64_t mode = get_float_mode()
    set_float_mode(mode | FLUSH_SUBNORMALS)
    lay_out_worker(&w, &arena, job)
    w.me, w.writes, w.odd_step = me, me.index == 0 or not job.crew, False
    if layers.feed != FEATURES and w.slot != w.state_bytes:
        memset(w.projected, 0, job.capacity * 3 * w.slot)
    if job.crew:
        begin_plan(&w.plan, &job.queue, 0, 1)
    else:
        begin_plan(&w.plan, &job.queue, me.index, me.count)
    while plan_block(&w.plan) and all_keep_going(&w):
        for depth in range(job.forward.layer_count):
            project_inputs(&w, &layers[depth])
            take_steps(&w, depth)
    set_float_mode(mode)


cdef int choose_team(Job* job) noexcept nogil:
    """Set the job's sizes, and return how many threads it should get."""
    cdef const Layer* layer = job.forward.layers
    cdef const Batch* batch = &job.forward.batch
    cdef Py_ssize_t full_lanes = batch.rows // max(1, batch.longest), depth, crew
    job.row_nanoseconds = 0
    for depth in range(job.forward.layer_count):
        job.row_nanoseconds += nanoseconds_per_row(&layer[depth])
    cdef int available = team_size(batch.rows * job.row_nanoseconds, batch.rows + LARGEST_CREW)
    cdef int threads = max(1, min(available, batch.sequences, full_lanes + 1))
    crew = 3 * layer.rule.hidden * layer.rule.padded * layer.kernels.itemsize // CREW_SHARE_BYTES
    crew = min(crew, LARGEST_CREW, available)
    job.crew = crew > 1 and crew >= threads and full_lanes < LANES_TO_WORK_ALONE * threads
    job.lanes = lanes_per_thread(batch, 1 if job.crew else threads, layer.kernels.tile_rows)
    job.capacity = max(job.lanes, min(BLOCK_ROWS, batch.rows))
    return crew if job.crew else threads


cdef void lay_out_job(Job* job, Arena* arena, int threads) noexcept nogil:
    cdef Arena one_thread = Arena(NULL, 0)
    cdef Worker w
    cdef int i
    lay_out_worker(&w, &one_thread, job)
    job.scratch_bytes = one_thread.position
    job.scratch = reserve(arena, threads * job.scratch_bytes)
    for i in range(2 * job.crew):
        job.exchange[i] = reserve(arena, job.capacity * 3 * w.slot)
    lay_out_queue(&job.queue, arena, &job.forward.batch)


cdef void pass_on_empty_states(const Forward* run) noexcept nogil:
    cdef Py_ssize_t size = run.layers.rule.hidden * run.layers.kernels.itemsize, sequence, depth
    for sequence in range(run.batch.sequences):
        if length_of(&run.batch, sequence) == 0:
            for depth in range(run.layer_count):
                if run.initial.data:
                    copy_row(state_at(run.final, depth, sequence),
                             state_at(run.initial, depth, sequence), size)
                else:
                    memset(state_at(run.final, depth, sequence), 0, size)


cdef Status run_forward(const Forward* forward) noexcept nogil:
    cdef Job job
    cdef Arena arena = Arena(NULL, 0)
    job.forward = forward
    cdef int threads = choose_team(&job)
    lay_out_job(&job, &arena, threads)
    if not allocate(&arena):
        return OUT_OF_MEMORY
    lay_out_job(&job, &arena, threads)
    fill_queue(&job.queue, forward.layers.reverse, True)
    if forward.final.data and job.queue.count < forward.batch.sequences:
        pass_on_empty_states(forward)
    cdef Status status = run_team(work, &job, threads)
    free(arena.allocation)
    return status
