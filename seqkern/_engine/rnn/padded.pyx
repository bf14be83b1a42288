"""Runs a layer's directions on a padded batch, on a host's threads. It never takes the GIL."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from seqkern._base.arena cimport Arena, allocate, release, reserve
from seqkern._base.host_pool cimport expect_work, host_pool, run_on_host
from seqkern._base.parallel cimport team_size
from seqkern._base.status cimport DONE, OUT_OF_MEMORY
from seqkern._engine.linear.dense cimport DenseProduct, dense_nanoseconds, run_dense
from seqkern._engine.ragged.batch cimport Batch, length_of, ragged_batch, uniform_batch
from seqkern._engine.rnn.forward cimport run_forward
from seqkern._engine.rnn.forward_pass cimport Forward
from seqkern._engine.rnn.layer cimport INPUT_ROWS, estimate_cost, output_bytes
from seqkern._engine.rnn.walk cimport from_layer
from seqkern._simd.cell_table cimport IDENTITY

# With fewer sequences than this for each thread, the steps cannot keep all threads at their peak.
cdef Py_ssize_t SEQUENCES_PER_THREAD = 3
# With fewer steps than this, W x is too small a product to be worth multiplying ahead.
cdef Py_ssize_t LEAST_STEPS_AHEAD = 8

# One pass for each direction.
cdef struct Passes:
    Forward forward[2]
    Status status[2]


cdef inline Py_ssize_t row_of(const Padded* p, Py_ssize_t sequence, Py_ssize_t step) noexcept nogil:
    return sequence * p.steps + step if p.batch_first else step * p.sequences + sequence


cdef inline bint is_taken(const Padded* p, Py_ssize_t sequence, Py_ssize_t step) noexcept nogil:
    """True if the mask, or else the lengths, keep this step. One of them must be given."""
    return p.mask[row_of(p, sequence, step)] != 0 if p.mask else step < p.lengths[sequence]


cdef Batch steps_taken(const Padded* p, int64_t* offsets) noexcept nogil:
    """Describe the steps that are taken as a ragged batch.

    `offsets` needs room for the batch's offsets and, after them, for the list of its rows.
    """
    cdef int64_t* rows = offsets + p.sequences + 1
    cdef Py_ssize_t longest = 0, count = 0, sequence, step
    offsets[0] = 0
    for sequence in range(p.sequences):
        for step in range(p.steps):
            if is_taken(p, sequence, step):
                rows[count] = row_of(p, sequence, step)
                count += 1
        offsets[sequence + 1], longest = count, max(longest, count - offsets[sequence])
    cdef Batch batch = ragged_batch(offsets, p.sequences, longest)
    batch.row_order = rows
    return batch


cdef void fill_gaps(const Padded* p) noexcept nogil:
    """Write the rows of y whose steps were left out."""
    cdef Py_ssize_t size = p.directions * output_bytes(p.layers), sequence, step
    cdef const char* last
    cdef char* row
    for sequence in range(p.sequences):
        last = NULL
        if p.gap == LAST_STATE and p.initial[0].data:
            last = p.initial[0].data + sequence * p.initial[0].stride
        for step in range(p.steps):
            row = p.y + row_of(p, sequence, step) * size
            if is_taken(p, sequence, step):
                last = row if p.gap != ZEROS else <char*>NULL
            elif last:
                memcpy(row, last, size)
            else:
                memset(row, 0, size)


cdef void zero_empty(const Padded* p, const Batch* batch, States final) noexcept nogil:
    """Zero one final state of each empty sequence, in every direction."""
    cdef Py_ssize_t sequence
    cdef int i
    for sequence in range(p.sequences):
        if length_of(batch, sequence) == 0:
            for i in range(p.directions):
                memset(from_layer(final, i).data + sequence * final.stride, 0,
                       output_bytes(p.layers))


cdef Forward pass_of(const Padded* p, const Batch* batch, int direction) noexcept nogil:
    """Describe the forward pass of one direction."""
    cdef Py_ssize_t size = output_bytes(p.layers)
    cdef Forward run
    cdef int state
    memset(&run, 0, sizeof(Forward))
    run.layers, run.layer_count, run.batch = p.layers + direction, 1, batch[0]
    run.x, run.x_stride = p.x, p.layers.inputs * p.layers.kernels.itemsize
    run.y, run.y_stride = p.y + direction * size if p.y else p.y, p.directions * size
    for state in range(p.layers.cell.state_count):
        run.initial[state] = from_layer(p.initial[state], direction)
        run.final[state] = from_layer(p.final[state], direction)
    return run


cdef Status multiply_ahead(
    Forward* run, Py_ssize_t rows, Layer* layer, Arena* arena
) noexcept nogil:
    """Find W x + b for all rows of x, on all threads, and leave the pass only its steps.

    `layer` and `arena` hold what the pass then reads. The result's bits do not change.
    """
    layer[0] = run.layers[0]
    cdef Py_ssize_t stride = layer.input.columns * layer.kernels.itemsize
    reserve(arena, rows * stride)
    if not allocate(arena):
        return OUT_OF_MEMORY
    cdef DenseProduct product = DenseProduct(
        matrix=&layer.input, dots=NULL, bias=layer.input_bias, activation=IDENTITY, x=run.x,
        x_stride=run.x_stride, rows=rows, out=reserve(arena, 0), out_stride=stride,
        out_width=layer.input.columns, interruptible=False,
    )
    layer.feed, run.layers, run.x, run.x_stride = INPUT_ROWS, layer, product.out, stride
    estimate_cost(layer)
    return run_dense(&product)


cdef void run_direction(void* job, int index, int _count) noexcept nogil:
    cdef Passes* passes = <Passes*>job
    passes.status[index] = run_forward(&passes.forward[index])


cdef Status run_directions(const Padded* p, const Batch* batch) noexcept nogil:
    """Run each direction's pass, side by side or one after the other."""
    cdef double nanoseconds = batch.rows * p.layers.row_nanoseconds
    cdef int threads = team_size(p.directions * nanoseconds, host_pool().threads), i
    # A thread for each direction needs no barrier, and each reads only its own weights. More
    # threads than two do better on one direction at a time, given sequences to share out.
    cdef bint side_by_side = p.directions == 2 and threads > 1 and min(threads, p.sequences) <= 2
    cdef bint ahead = (
        threads > 1 + side_by_side and batch.longest >= LEAST_STEPS_AHEAD
        and p.sequences < SEQUENCES_PER_THREAD * threads
        and team_size(dense_nanoseconds(&p.layers.input, batch.rows), threads) > 1
    )
    cdef Status status = DONE
    cdef Passes passes
    cdef Layer layers[2]
    cdef Arena arenas[2]
    # The first row waits for the weights, so it takes about four times as long.
    expect_work(nanoseconds + 3 * p.layers.row_nanoseconds)
    for i in range(p.directions):
        passes.forward[i], arenas[i] = pass_of(p, batch, i), Arena(NULL, 0)
        if ahead and status == DONE:
            status = multiply_ahead(
                &passes.forward[i], p.steps * p.sequences, &layers[i], &arenas[i]
            )
        if not side_by_side and status == DONE:
            status = run_forward(&passes.forward[i])
    if side_by_side and status == DONE:
        run_on_host(run_direction, &passes, 2, False)
        status = passes.status[1] if passes.status[0] == DONE else passes.status[0]
    for i in range(p.directions):
        release(&arenas[i])
    return status


cdef Status run_padded(const Padded* p) noexcept nogil:
    """Run a layer on a padded batch. A host's thread pool must be in use."""
    cdef Batch batch = uniform_batch(p.sequences, p.steps)
    cdef Arena arena = Arena(NULL, 0)
    cdef bint has_gaps = (p.lengths or p.mask) and batch.rows
    cdef Status status = DONE
    cdef int state
    batch.time_major = not p.batch_first and p.sequences > 1
    if has_gaps:
        reserve(&arena, (p.sequences + 1 + batch.rows) * sizeof(int64_t))
        if not allocate(&arena):
            return OUT_OF_MEMORY
        batch = steps_taken(p, <int64_t*>reserve(&arena, 0))
    if batch.rows or not p.empty_ends_in_zeros:
        status = run_directions(p, &batch)
    if has_gaps and p.y:
        fill_gaps(p)
    for state in range(p.layers.cell.state_count):
        if p.empty_ends_in_zeros and p.final[state].data:
            zero_empty(p, &batch, p.final[state])
    release(&arena)
    return status
