"""Runs the forward pass of any cell.

Each thread plans a block of steps, multiplies all the block's inputs in one product, and then takes
the steps. It does so layer after layer, so rows between layers never leave the cache.
"""

from libc.stdint cimport int64_t

from seqkern._base.arena cimport Arena, allocate, release, reserve
from seqkern._base.status cimport OUT_OF_MEMORY
from seqkern._engine.linear.blas cimport GEMM_ROWS
from seqkern._engine.linear.matrix cimport Matrix, plain_product
from seqkern._engine.ragged.rows cimport copy_rows, put_rows, take_rows
from seqkern._engine.rnn cimport transposed
from seqkern._engine.rnn.cell cimport Cell, Stage, state_width
from seqkern._engine.rnn.forward_pass cimport take_blocks
from seqkern._engine.rnn.layer cimport (
    FEATURES,
    TOKENS,
    Layer,
    layer_workspace,
    output_bytes,
    uses_blas,
)
from seqkern._engine.rnn.schedule cimport Step, fill_queue, lay_out_plan
from seqkern._engine.rnn.sharing cimport (
    Share,
    Sharing,
    begin_share,
    choose_sharing,
    lay_out_sharing,
    multiply_shared,
    run_shares,
    scratch_of,
)
from seqkern._engine.rnn.walk cimport LaneState, from_layer, lane_state, pass_over_empty, walk_block
from seqkern._simd.cell_table cimport MOST_STATES
from seqkern._simd.table cimport Product

# Rows to multiply at once: enough to repay reading the input weights.
cdef Py_ssize_t BLOCK_ROWS = 64

# One share's scratch memory.
cdef struct Worker:
    Share share
    const Forward* run
    char* features  # per visit: a row of x, then the output of each layer in turn
    Py_ssize_t feature_stride
    char* input_rows  # per visit: W x + b
    char* all_lanes  # layer after layer
    Py_ssize_t layer_bytes  # of one layer's lanes
    char* workspace
    # of the layer that is now running
    const Layer* layer
    char* lanes
    Py_ssize_t lane_stride
    Py_ssize_t input_stride
    bint skips_zeros  # whether a sequence's first step may skip the product with its zero state


cdef void lay_out_worker(
    Share* share, Arena* arena, const Forward* run, const Sharing* sharing
) noexcept nogil:
    """Reserve a worker's memory, and set up `share` in it. NULL only reserves the memory."""
    cdef Worker sizing
    cdef Worker* w = <Worker*>share if share else &sizing
    cdef Py_ssize_t workspace = 0, features = 8, lane_bytes = 0, index  # 8 bytes hold a token
    cdef Py_ssize_t size = run.layers.kernels.itemsize
    cdef const Layer* layer
    for index in range(run.layer_count):
        layer = &run.layers[index]
        workspace = max(workspace, layer_workspace(layer, sharing.capacity))
        features = max(features, layer.inputs * size, layer.cell.layout.span * size)
        lane_bytes = max(lane_bytes, layer.cell.layout.lane_width * size)
    reserve(arena, sizeof(Worker))
    w.run, w.feature_stride, w.layer_bytes = run, features, sharing.lanes * lane_bytes
    w.workspace = reserve(arena, workspace)
    lay_out_plan(&w.share.plan, arena, sharing.lanes, sharing.capacity)
    w.features = reserve(arena, sharing.capacity * features)
    # A lane is wider than an input row, so this leaves room to read a vector past the last.
    w.input_rows = reserve(arena, sharing.capacity * lane_bytes)
    w.all_lanes = reserve(arena, run.layer_count * w.layer_bytes)


cdef inline void affine(
    Worker* w, const Matrix* matrix, const char* bias, const char* left, Py_ssize_t left_stride,
    Py_ssize_t rows, char* out, Py_ssize_t out_stride,
) noexcept nogil:
    """Compute out = bias + left @ matrix."""
    cdef Product product = plain_product(matrix, left, left_stride, rows, bias, out, out_stride)
    product.workspace = w.workspace
    multiply_shared(&w.share, matrix, &product)


cdef void find_input_rows(Worker* w) noexcept nogil:
    """Find W x + b for every visit of the block."""
    cdef const Forward* run = w.run
    cdef const Layer* layer = w.layer
    cdef const int64_t* rows = w.share.plan.rows
    cdef Py_ssize_t visits = w.share.plan.visits, stride = w.input_stride, i
    cdef int64_t* tokens = <int64_t*>w.features
    if layer.feed == FEATURES:
        if w.share.layer_index == 0:
            take_rows(w.features, w.feature_stride, run.x, run.x_stride, rows, visits,
                      layer.inputs * layer.kernels.itemsize, True)
        affine(w, &layer.input, layer.input_bias, w.features, w.feature_stride, visits,
               w.input_rows, stride)
    elif layer.feed == TOKENS:
        for i in range(visits):
            tokens[i] = (<const int64_t*>run.x)[rows[i]]
        take_rows(w.input_rows, stride, layer.table, stride, tokens, visits, stride, True)
    else:
        take_rows(w.input_rows, stride, run.x, run.x_stride, rows, visits, run.x_stride, True)


cdef inline char* slot_of(const Worker* w, int slot) noexcept nogil:
    """Return a slot's address in the first lane."""
    return w.lanes + w.layer.cell.layout.lane_at[slot] * w.layer.kernels.itemsize


cdef inline void save_rows(Worker* w, const int64_t* rows, Py_ssize_t live) noexcept nogil:
    """Copy the live lanes, without their padding, to their saved rows for the backward pass."""
    cdef const Cell* cell = &w.layer.cell
    cdef Py_ssize_t size = w.layer.kernels.itemsize, stride = cell.layout.saved_width * size
    cdef int slot
    if stride == w.lane_stride:
        put_rows(w.run.saved, stride, rows, w.lanes, stride, live, stride, False)
        return
    for slot in range(cell.slots):
        put_rows(w.run.saved + cell.layout.saved_at[slot] * size, stride, rows, slot_of(w, slot),
                 w.lane_stride, live, cell.widths[slot] * size, False)


cdef void take_step(Share* share, Step step) noexcept nogil:
    """Take one step: each stage's product and then its kernel. Then write the output rows."""
    cdef Worker* w = <Worker*>share
    cdef const Layer* layer = w.layer
    cdef const Cell* cell = &layer.cell
    cdef const Stage* stage
    cdef Py_ssize_t stride = w.lane_stride, multiplied
    cdef char* target
    cdef int index
    for index in range(cell.stage_count):
        stage = &cell.stages[index]
        target = w.lanes + cell.layout.product_at[stage.target] * layer.kernels.itemsize
        # Lanes that begin with a zero state need no product: its result is the bias.
        multiplied = step.carried if w.skips_zeros and index == 0 else step.live
        affine(w, &layer.matrices[index], layer.biases[index], slot_of(w, stage.source), stride,
               multiplied, target, stride)
        if multiplied < step.live:
            copy_rows(target + multiplied * stride, stride, layer.biases[0], 0,
                      step.live - multiplied, layer.matrices[0].columns * layer.kernels.itemsize)
        if stage.kernels.forward:
            stage.kernels.forward(
                &cell.layout, w.input_rows + share.visit * w.input_stride, w.lanes, step.live
            )
    cdef const char* output = slot_of(w, cell.states[0])
    cdef const int64_t* rows = share.plan.rows + share.visit
    if share.layer_index + 1 < w.run.layer_count:
        copy_rows(w.features + share.visit * w.feature_stride, w.feature_stride, output, stride,
                  step.live, output_bytes(layer))
    elif share.writes:
        if w.run.y:
            put_rows(w.run.y, w.run.y_stride, rows, output, stride, step.live, output_bytes(layer),
                     not share.prefetch)
        if w.run.saved:
            save_rows(w, rows, step.live)


cdef bint run_layer(Share* share) noexcept nogil:
    """Take the share's present layer through the block, or through the rest of it."""
    cdef Worker* w = <Worker*>share
    cdef Py_ssize_t index = share.layer_index
    cdef const Layer* layer = &w.run.layers[index]
    cdef LaneState states[MOST_STATES]
    cdef int i
    w.layer, w.lanes = layer, w.all_lanes + index * w.layer_bytes
    w.lane_stride = layer.cell.layout.lane_width * layer.kernels.itemsize
    w.input_stride = layer.cell.layout.input_width * layer.kernels.itemsize
    # Zero times an infinite weight is NaN, which skipping the product would hide.
    w.skips_zeros = w.run.initial[0].data == NULL and layer.matrices[0].finite
    for i in range(layer.cell.state_count):
        states[i] = lane_state(
            share, layer, i, slot_of(w, layer.cell.states[i]), w.lane_stride,
            from_layer(w.run.initial[i], index), from_layer(w.run.final[i], index),
        )
    if share.step == 0:
        find_input_rows(w)
    return walk_block(share, layer, states, take_step, False)


cdef bint work(Share* share) noexcept nogil:
    """Take a share through all its blocks. False if it must pause."""
    return take_blocks(share, (<Worker*>share).run, run_layer)


cdef Status run_forward(const Forward* run) noexcept nogil:
    cdef Sharing sharing
    cdef Share* share
    cdef Arena arena = Arena(NULL, 0), one_share = Arena(NULL, 0)
    cdef const Layer* layer
    cdef double row_nanoseconds = 0
    cdef Py_ssize_t index, least_rows = 1, widest = 0
    cdef int i
    for index in range(run.layer_count):
        layer = &run.layers[index]
        row_nanoseconds += layer.row_nanoseconds
        widest = max(widest, layer.cell.layout.lane_width * layer.kernels.itemsize)
        if uses_blas(layer):
            # BLAS may round a row differently with different neighbours. So a batch of up to
            # GEMM_ROWS rows is never divided by sequence, whatever the thread count.
            least_rows = GEMM_ROWS + 1
    cdef Py_ssize_t row_bytes = run.x_stride + run.y_stride + (widest if run.saved else 0)
    choose_sharing(
        &sharing, run.layers, &run.batch, row_nanoseconds, row_bytes, BLOCK_ROWS, least_rows
    )
    cdef bint narrow = transposed.choose(&sharing, run)
    lay_out = transposed.lay_out_worker if narrow else lay_out_worker
    lay_out(NULL, &one_share, run, &sharing)
    lay_out_sharing(&sharing, &arena, &run.batch, one_share.position, widest)
    if not allocate(&arena):
        return OUT_OF_MEMORY
    lay_out_sharing(&sharing, &arena, &run.batch, one_share.position, widest)
    fill_queue(&sharing.queue, run.layers.reverse, True)
    for i in range(sharing.shares):
        share = <Share*>scratch_of(&sharing, i)
        one_share.position = <size_t>share
        lay_out(share, &one_share, run, &sharing)
        begin_share(share, &sharing, i)
    if sharing.queue.count < run.batch.sequences:  # some sequences are empty
        for index in range(run.layer_count):
            layer = &run.layers[index]
            for i in range(layer.cell.state_count):
                pass_over_empty(
                    &run.batch, from_layer(run.initial[i], index), from_layer(run.final[i], index),
                    state_width(&layer.cell, i) * layer.kernels.itemsize,
                )
    cdef Status status = run_shares(
        &sharing, transposed.work if narrow else work, run.interruptible
    )
    release(&arena)
    return status
