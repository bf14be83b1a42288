"""Runs the backward pass of any cell: the forward pass's schedule and stages, the other way.

After a block of steps, a few products turn its gradient rows into the gradients of x and the
weights, while they are still in the cache. Sequences are dealt by a fixed rule and the shares' sums
are added in order, so a run repeats to the bit.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from seqkern._base.arena cimport CACHE_LINE, Arena, allocate, release, reserve, round_up
from seqkern._base.parallel cimport must_return, run_chunks, team_size
from seqkern._base.signals cimport poll_signals
from seqkern._base.status cimport DONE, OUT_OF_MEMORY
from seqkern._engine.linear cimport sums
from seqkern._engine.linear.prefetcher cimport also_prefetch, begin_prefetch
from seqkern._engine.linear.matrix cimport (
    BLAS,
    Matrix,
    fill_matrix,
    lay_out_matrix,
    multiply,
    plain_product,
)
from seqkern._engine.linear.sums cimport OuterProducts, Sum
from seqkern._engine.ragged.rows cimport put_rows, take_rows
from seqkern._engine.rnn.cell cimport (
    BIAS_HH,
    BIAS_IH,
    UNIT_WEIGHTS,
    WEIGHT_IH,
    Cell,
    Stage,
    after_input_gradients,
    stage_outputs,
    state_width,
)
from seqkern._engine.rnn.layer cimport largest_matrix, output_bytes, tiles_for
from seqkern._engine.rnn.schedule cimport (
    Plan,
    Step,
    fill_queue,
    find_rows,
    lay_out_plan,
    plan_block,
)
from seqkern._engine.rnn.sharing cimport (
    Share,
    Sharing,
    begin_share,
    choose_sharing,
    lay_out_sharing,
    multiply_shared,
    part_start,
    run_shares,
    scratch_of,
)
from seqkern._engine.rnn.walk cimport LaneState, lane_state, pass_over_empty, read_state, walk_block
from seqkern._simd.cell_table cimport MOST_STAGES, BackStep, CellLayout
from seqkern._simd.table cimport Kernels, Product, Strided

# Rows per block: each block reads and writes all the weight gradients once.
cdef Py_ssize_t BLOCK_ROWS = 192
# A share of whole sequences has its own weight gradients, which cost about this many rows to add.
cdef Py_ssize_t LEAST_ROWS = 48
# Packing more weights than this takes long enough that Ctrl-C is checked for afterwards.
cdef Py_ssize_t SLOW_TO_PACK = 4 << 20

cdef enum:
    # A worker's sums are those of the input weights, then each stage's, then the unit sums.
    MOST_SUMS = MOST_STAGES + 2

cdef struct Job:
    const Backward* run
    Sharing sharing
    Matrix input  # the forward pass's matrices, transposed
    Matrix matrices[MOST_STAGES]
    char* zeros
    char* results[MOST_SUMS]  # where each sum finally goes
    bint wants_initial  # whether the initial states' gradients are asked for

# One share's scratch memory. BackStep, in _simd/cell_table.pxd, describes the arrays that the
# kernels see.
cdef struct Worker:
    Share share
    const Job* job
    const Backward* run
    const Cell* cell
    Py_ssize_t size  # of a number
    Py_ssize_t span  # in bytes
    char* carried  # per lane
    # per visit
    char* grad_y
    int64_t* earlier_rows  # the row that the forward pass took one step before
    char* previous
    char* gradients
    Py_ssize_t gradient_stride
    char* rows  # x, a stage's source or the gradient of x, as each product needs
    Py_ssize_t row_stride
    char* panels
    int64_t* block_rows  # the plan's, kept while the next block is planned
    Py_ssize_t visits
    Py_ssize_t blocks  # finished so far
    int sums_left  # how many sums still lack the block whose steps were just taken
    char* block_unit_sums
    Sum sums[MOST_SUMS]


cdef Py_ssize_t gradient_bytes(const Layer* layer) noexcept nogil:
    """Return the stride of gradient rows, with room for a kernel to write a vector past the end."""
    cdef const Cell* cell = &layer.cell
    cdef Py_ssize_t width = after_input_gradients(cell, layer.kernels)
    cdef int i
    for i in range(cell.stage_count):
        width = max(width, cell.layout.gradient_at[i] + stage_outputs(cell, &cell.stages[i])
                    + layer.kernels.vlen)
    # An odd number of lines, or a column of these rows would crowd a few sets of the cache.
    return round_up(width * layer.kernels.itemsize, CACHE_LINE) | CACHE_LINE


cdef void lay_out_worker(Worker* w, Arena* arena, const Job* job, bint first) noexcept nogil:
    """Reserve a worker's memory. The `first` one sums straight into the results where it can."""
    cdef const Layer* layer = job.run.layer
    cdef const Cell* cell = &layer.cell
    cdef Py_ssize_t capacity = job.sharing.capacity, rows, width
    cdef bint long_run = job.run.batch.rows > sums.BLOCKS_PER_STRETCH * capacity
    cdef int i
    reserve(arena, sizeof(Worker))
    w.job, w.run, w.cell, w.size, w.blocks = job, job.run, cell, layer.kernels.itemsize, 0
    w.sums_left = 0
    w.span, w.gradient_stride = cell.layout.span * w.size, gradient_bytes(layer)
    w.row_stride = max(w.span, round_up(layer.inputs, layer.kernels.vlen) * w.size)
    for i in range(cell.stage_count + 2):
        rows, width = cell.unit_sums, cell.layout.hidden
        if i == 0:
            rows, width = cell.gates * cell.layout.hidden, layer.inputs
        elif i <= cell.stage_count:
            rows = stage_outputs(cell, &cell.stages[i - 1])
            width = cell.widths[cell.stages[i - 1].source]
        sums.lay_out(&w.sums[i], arena, layer.kernels, rows, width, long_run,
                     job.results[i] if first else NULL)
    w.block_unit_sums = reserve(arena, cell.unit_sums * cell.layout.padded * w.size)
    lay_out_plan(&w.share.plan, arena, job.sharing.lanes, capacity)
    w.carried = reserve(arena, job.sharing.lanes * (cell.state_count + 1) * w.span)
    w.grad_y = reserve(arena, capacity * w.span)
    w.earlier_rows = <int64_t*>reserve(arena, capacity * sizeof(int64_t))
    w.block_rows, w.visits = <int64_t*>reserve(arena, capacity * sizeof(int64_t)), 0
    w.previous = reserve(arena, capacity * cell.state_count * w.span)
    w.gradients = reserve(arena, capacity * w.gradient_stride)
    w.rows = reserve(arena, capacity * w.row_stride)
    w.panels = reserve(arena, capacity * w.row_stride)


cdef inline void take_saved(
    const Worker* w, char* target, Py_ssize_t stride, int slot, const int64_t* rows
) noexcept nogil:
    """Copy one slot of the listed saved rows to `target`, one row for each visit."""
    cdef const CellLayout* layout = &w.cell.layout
    take_rows(target, stride, w.run.saved + layout.saved_at[slot] * w.size,
              layout.saved_width * w.size, rows, w.visits, w.cell.widths[slot] * w.size,
              True)


cdef void plan_next_block(Worker* w) noexcept nogil:
    """Plan the next block, and set up the prefetch of its rows.

    This is done early, so that they arrive during the products that finish the present block.
    """
    cdef const Backward* run = w.run
    cdef Plan* plan = &w.share.plan
    cdef Py_ssize_t saved_bytes = w.cell.layout.saved_width * w.size
    plan_block(plan)
    begin_prefetch(&w.share.prefetcher, plan.rows, plan.visits, 2 * tiles_for(run.layer, w.visits))
    also_prefetch(&w.share.prefetcher, run.saved, saved_bytes, saved_bytes)
    also_prefetch(&w.share.prefetcher, run.grad_y, run.grad_y_stride, output_bytes(run.layer))


cdef void begin_block(Worker* w) noexcept nogil:
    """Gather each visit's output gradient, and the states that its step began with."""
    cdef const Plan* plan = &w.share.plan
    cdef const int64_t* ended
    cdef Py_ssize_t stride = w.cell.state_count * w.span, first, index, i
    cdef char* previous
    cdef int state
    if w.blocks == 0:  # for the padding, and a grad_y that is not given
        memset(w.grad_y, 0, plan.capacity * w.span)
        memset(w.previous, 0, plan.capacity * stride)
    memset(w.block_unit_sums, 0, w.cell.unit_sums * w.cell.layout.padded * w.size)
    w.visits = plan.visits
    memcpy(w.block_rows, plan.rows, w.visits * sizeof(int64_t))
    begin_prefetch(&w.share.prefetcher, plan.rows, plan.visits, tiles_for(w.run.layer, w.visits))
    also_prefetch(&w.share.prefetcher, w.run.x, w.run.x_stride, w.run.layer.inputs * w.size)
    also_prefetch(&w.share.prefetcher, w.run.grad_x, w.run.layer.inputs * w.size,
                  w.run.layer.inputs * w.size)
    find_rows(plan, 1 if w.run.layer.reverse else -1, w.earlier_rows)
    if w.run.grad_y:
        take_rows(w.grad_y, w.span, w.run.grad_y, w.run.grad_y_stride, plan.rows, plan.visits,
                  output_bytes(w.run.layer), False)
    for state in range(w.cell.state_count):
        previous, ended, first = w.previous + state * w.span, plan.ended_lanes, 0
        take_saved(w, previous, stride, w.cell.states[state], w.earlier_rows)
        # A lane that ends here took its first forward step, which began with the initial state.
        for index in range(plan.step_count):
            for i in range(plan.steps[index].endings):
                read_state(previous + (first + ended[i]) * stride, &w.run.initial[state],
                           plan.sequences[first + ended[i]], state_width(w.cell, state) * w.size)
            ended, first = ended + plan.steps[index].endings, first + plan.steps[index].live


cdef void take_step(Share* share, Step step) noexcept nogil:
    """Take one step backwards: each stage's kernel and then its product, last stage first."""
    cdef Worker* w = <Worker*>share
    cdef const Cell* cell = w.cell
    cdef Py_ssize_t visit = share.visit, stride = (cell.state_count + 1) * w.span
    cdef BackStep back = BackStep(
        count=step.live, saved=w.run.saved, rows=share.plan.rows + visit,
        grad_y=w.grad_y + visit * w.span,
        previous=w.previous + visit * cell.state_count * w.span, carried=w.carried,
        gradients=w.gradients + visit * w.gradient_stride, gradient_stride=w.gradient_stride,
        unit_sums=w.block_unit_sums,
    )
    cdef Product product
    cdef int index
    for index in range(cell.stage_count - 1, -1, -1):
        cell.stages[index].kernels.backward(&cell.layout, &back)
        if index == 0 and step.endings == step.live and not w.job.wants_initial:
            return  # nothing would read the state's gradient
        product = plain_product(
            &w.job.matrices[index], back.gradients + cell.layout.gradient_at[index] * w.size,
            w.gradient_stride, step.live, w.job.zeros,
            w.carried + index * cell.state_count * w.span, stride,
        )
        if cell.stages[index].kernel_reads_source:
            product.start, product.start_stride = product.out, stride
        multiply_shared(share, &w.job.matrices[index], &product)


cdef void write_grad_x(Worker* w) noexcept nogil:
    """Multiply the block's gradient rows by the input weights, and write or add them to grad_x."""
    cdef const Backward* run = w.run
    cdef Py_ssize_t low = part_start(&w.share, w.visits, 0), i
    cdef Py_ssize_t count = part_start(&w.share, w.visits, 1) - low
    cdef Py_ssize_t size = run.layer.inputs * w.size
    # BLAS rounds a row differently with different neighbours, so one thread takes all the rows.
    if w.job.input.backend == BLAS:
        low, count = 0, w.visits if w.share.writes else 0
    cdef const int64_t* rows = w.block_rows + low
    cdef Product product = plain_product(
        &w.job.input, w.gradients + low * w.gradient_stride, w.gradient_stride, count, w.job.zeros,
        w.rows, w.row_stride,
    )
    product.prefetch = w.share.prefetch
    multiply(&w.job.input, &product)
    if not run.add_to_grad_x:
        put_rows(run.grad_x, size, rows, w.rows, w.row_stride, count, size, False)
        return
    for i in range(count):
        run.layer.kernels.rows.add_to_row(
            run.grad_x + rows[i] * size, w.rows + i * w.row_stride, run.layer.inputs
        )


cdef inline void add_outer_products(
    Worker* w, int index, Py_ssize_t gradient_at, const char* rows, Py_ssize_t stride
) noexcept nogil:
    """Add the block's gradients.T @ rows to this share's part of one sum."""
    cdef const Sum* total = &w.sums[index]
    cdef Py_ssize_t band = sums.row_unit(), bands = (total.rows + band - 1) // band
    cdef OuterProducts products = OuterProducts(
        count=w.visits, left=w.gradients + gradient_at * w.size,
        left_stride=w.gradient_stride, right=rows, right_stride=stride,
        first=min(total.rows, band * part_start(&w.share, bands, 0)),
        stop=min(total.rows, band * part_start(&w.share, bands, 1)),
        panels=w.panels, zeros=w.job.zeros, prefetch=w.share.prefetch,
    )
    sums.add_outer_products(total, w.blocks, &products)


cdef void add_block_to_sum(Worker* w, int index) noexcept nogil:
    """Add the present block to sum `index`: the input weights', a stage's, or the unit sums."""
    cdef const Cell* cell = w.cell
    if index == 0:
        take_rows(w.rows, w.row_stride, w.run.x, w.run.x_stride, w.block_rows, w.visits,
                  w.run.layer.inputs * w.size, False)
        add_outer_products(w, 0, 0, w.rows, w.row_stride)
    elif index == 1:
        add_outer_products(w, 1, cell.layout.gradient_at[0], w.previous, cell.state_count * w.span)
    elif index <= cell.stage_count:
        take_saved(w, w.rows, w.row_stride, cell.stages[index - 1].source, w.block_rows)
        add_outer_products(w, index, cell.layout.gradient_at[index - 1], w.rows, w.row_stride)
    elif w.share.writes:
        sums.add_block(&w.sums[index], w.blocks, w.block_unit_sums)


cdef bint finish_block(Worker* w) noexcept nogil:
    """Add the present block to the sums that still lack it. False if it must pause first.

    It can pause between sums because, in a wide layer, each takes a tenth of a second.
    """
    while w.sums_left:
        # A lockstep team pauses only after a barrier, so its threads never stop at different sums.
        if must_return(w.share.thread, w.visits * w.run.layer.row_nanoseconds / 2):
            return False
        add_block_to_sum(w, w.cell.stage_count + 2 - w.sums_left)
        w.sums_left -= 1
        w.blocks += w.sums_left == 0
    return True


cdef bint work(Share* share) noexcept nogil:
    """Take a share through all its blocks. False if it must pause; it then resumes there."""
    cdef Worker* w = <Worker*>share
    cdef LaneState states[MOST_STATES]
    cdef int i
    for i in range(w.cell.state_count):
        states[i] = lane_state(
            share, w.run.layer, i, w.carried + i * w.span, (w.cell.state_count + 1) * w.span,
            w.run.grad_final[i], w.run.grad_initial[i],
        )
    if w.visits == 0:
        plan_next_block(w)
    while finish_block(w):
        if share.plan.visits == 0:
            return True
        if share.step == 0:
            begin_block(w)
        if not walk_block(share, w.run.layer, states, take_step, False):
            break
        plan_next_block(w)
        if w.run.grad_x:
            write_grad_x(w)
        w.sums_left = w.cell.stage_count + 2
    return False


cdef inline int summing_shares(const Job* job) noexcept nogil:
    """Count the shares with sums of their own.

    With split products there is one, since all shares fill different rows of the first one's sums.
    """
    return 1 if job.sharing.split_products else job.sharing.shares


cdef void add_up_shares(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    """Add the shares' sums, in order, into parts [first, stop) of every result.

    Each result is cut into as many parts as there are shares.
    """
    cdef const Job* job = <const Job*>task
    cdef const Worker* w
    cdef int parts = job.sharing.shares, index, share
    cdef bint begun
    for index in range(job.run.layer.cell.stage_count + 2):
        begun = False
        for share in range(summing_shares(job)):
            w = <const Worker*>scratch_of(&job.sharing, share)
            begun = sums.collect(
                &w.sums[index], w.blocks, w.sums[index].rows * first // parts,
                w.sums[index].rows * stop // parts, job.results[index], begun,
            )


cdef void write_unit_sums(const Job* job) noexcept nogil:
    """Copy the unit sums to the gradients of the biases and the unit weights."""
    cdef const Cell* cell = &job.run.layer.cell
    cdef char** gradients = job.run.gradients
    cdef const char* found = job.results[cell.stage_count + 1]
    cdef Py_ssize_t size = cell.layout.hidden * job.run.layer.kernels.itemsize
    cdef int gate
    if gradients[<int>BIAS_IH]:
        memcpy(gradients[<int>BIAS_IH], found, cell.gates * size)
    if gradients[<int>BIAS_HH]:
        for gate in range(cell.gates):
            memcpy(gradients[<int>BIAS_HH] + gate * size, found + cell.bias_hh_sums[gate] * size,
                   size)
    if cell.unit_weight_rows:
        memcpy(gradients[<int>UNIT_WEIGHTS],
               found + (cell.unit_sums - cell.unit_weight_rows) * size,
               cell.unit_weight_rows * size)


cdef void lay_out_job(Job* job, Arena* arena) noexcept nogil:
    cdef const Backward* run = job.run
    cdef const Kernels* kernels = run.layer.kernels
    cdef const Cell* cell = &run.layer.cell
    cdef const Stage* stage
    cdef Arena one_share = Arena(NULL, 0)
    cdef Worker sizing
    cdef int index
    lay_out_worker(&sizing, &one_share, job, False)
    lay_out_sharing(&job.sharing, arena, &run.batch, one_share.position, sizing.span)
    lay_out_matrix(&job.input, arena, kernels, cell.gates * cell.layout.hidden,
                   run.layer.inputs if run.grad_x else 0, 1, run.in_place)
    job.results[0] = run.gradients[<int>WEIGHT_IH]
    for index in range(cell.stage_count):
        stage = &cell.stages[index]
        lay_out_matrix(&job.matrices[index], arena, kernels, stage_outputs(cell, stage),
                       cell.widths[stage.source], 1, run.in_place)
        job.results[1 + index] = run.gradients[<int>stage.weight] + (
            stage.first_block * cell.widths[stage.target] * cell.widths[stage.source] * sizing.size
        )
    job.results[cell.stage_count + 1] = reserve(arena, cell.unit_sums * sizing.span)
    job.zeros = reserve(arena, sizing.row_stride)
    if arena.allocation:
        memset(job.zeros, 0, sizing.row_stride)


cdef void fill_transposed(Matrix* matrix, Strided weight) noexcept nogil:
    weight.depth_stride, weight.column_stride = weight.column_stride, weight.depth_stride
    fill_matrix(matrix, &weight, True)


cdef void begin_workers(Job* job) noexcept nogil:
    cdef const Worker* first = <const Worker*>scratch_of(&job.sharing, 0)
    cdef Worker* w
    cdef Arena arena
    cdef int share, index
    for share in range(job.sharing.shares):
        w = <Worker*>scratch_of(&job.sharing, share)
        arena = Arena(NULL, <size_t>w)
        lay_out_worker(w, &arena, job, share == 0)
        begin_share(&w.share, &job.sharing, share)
        if share >= summing_shares(job):
            for index in range(w.cell.stage_count + 2):
                w.sums[index] = first.sums[index]


cdef Status run_backward(const Backward* run) noexcept nogil:
    cdef const Layer* layer = run.layer
    cdef Job job
    cdef Arena arena = Arena(NULL, 0)
    cdef int i
    job.run, job.wants_initial = run, run.grad_initial[0].data != NULL
    choose_sharing(&job.sharing, layer, &run.batch, 2 * layer.row_nanoseconds,
                   2 * run.x_stride + layer.cell.layout.saved_width * layer.kernels.itemsize,
                   BLOCK_ROWS, LEAST_ROWS)
    lay_out_job(&job, &arena)
    if not allocate(&arena):
        return OUT_OF_MEMORY
    lay_out_job(&job, &arena)
    fill_transposed(&job.input, layer.weights.input)
    for i in range(layer.cell.stage_count):
        if i or run.batch.longest > 1 or job.wants_initial:  # else take_step() skips the product
            fill_transposed(&job.matrices[i], layer.weights.blocks[i][0])
    fill_queue(&job.sharing.queue, not layer.reverse, False)
    for i in range(layer.cell.state_count):
        pass_over_empty(&run.batch, run.grad_final[i], run.grad_initial[i],
                        state_width(&layer.cell, i) * layer.kernels.itemsize)
    begin_workers(&job)
    cdef Status status = poll_signals() if largest_matrix(layer) > SLOW_TO_PACK else DONE
    if status == DONE:
        status = run_shares(&job.sharing, work, True)
    if status == DONE:
        # Adding runs at about 4 numbers a nanosecond.
        run_chunks(add_up_shares, &job, job.sharing.shares, 1, team_size(
            (summing_shares(&job) - 1) * largest_matrix(layer) / 2.0, job.sharing.shares
        ))
        write_unit_sums(&job)
    release(&arena)
    return status
