"""Runs the forward pass of a narrow cell, with one vector across many lanes.

A unit's values in all lanes lie side by side, so no vector is half empty. The tile then takes the
weights as its rows and the lanes as its panel, and the cell's kernels see a single lane that is as
wide as all of them. Every number goes through the same operations as in forward.pyx, and so has
the same bits.
"""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from seqkern._base.arena cimport reserve
from seqkern._base.choices cimport (
    LEAST_PLAIN_WIDTH,
    PER_ACTIVATION,
    PER_PLAIN_ROW,
    PER_STEP,
    PER_TRANSPOSE,
    TRANSPOSED_LANES,
    decide,
)
from seqkern._engine.ragged.batch cimport Batch
from seqkern._engine.ragged.rows cimport copy_rows
from seqkern._engine.rnn.cell cimport Cell, Stage, stage_outputs, state_width
from seqkern._engine.rnn.forward_pass cimport take_blocks
from seqkern._engine.rnn.layer cimport FEATURES, TOKENS, Layer, multiplies_in_float
from seqkern._engine.rnn.schedule cimport Step, lay_out_plan
from seqkern._engine.rnn.walk cimport LaneState, from_layer, lane_state, walk_block
from seqkern._simd.cell_table cimport MOST_GATES, MOST_SLOTS, MOST_STATES, CellLayout
from seqkern._simd.table cimport FULL, Kernels, Panels, Product, Strided, Transposing

# Steps per block: enough to repay planning, and few enough to stay in the first cache.
cdef Py_ssize_t BLOCK_STEPS = 4

# One share's scratch memory.
cdef struct Worker:
    Share share
    const Forward* run
    Py_ssize_t unit_bytes  # one number in every lane
    char* features  # one step's x; in a stack, each step's output from the layer below
    Py_ssize_t step_bytes  # of one step's features; 0 unless it is a stack
    char* input_rows
    int64_t* tokens
    char* all_lanes  # layer after layer
    Py_ssize_t layer_bytes  # of one layer's lanes
    CellLayout* layouts  # per layer
    # of the layer that is now running
    const Layer* layer
    char* lanes


cdef inline Py_ssize_t divide_up(Py_ssize_t count, Py_ssize_t size) noexcept nogil:
    return (count + size - 1) // size


cdef void add_costs(const Layer* layer, double* plain, double* transposed) noexcept nogil:
    """Add what one row costs in a layer's products and activations, for each kind of lane."""
    cdef const Cell* cell = &layer.cell
    cdef const Stage* stage
    cdef double vlen = layer.kernels.vlen, gates = cell.gates + cell.state_count - 1
    cdef int index
    plain[0] += <double>PER_PLAIN_ROW + <double>PER_ACTIVATION * gates * cell.layout.padded / vlen
    transposed[0] += <double>PER_ACTIVATION * gates * cell.layout.hidden / vlen
    if layer.feed == FEATURES:
        plain[0] += layer.inputs * layer.input.columns / vlen
        transposed[0] += layer.inputs * layer.input.width / vlen
    for index in range(cell.stage_count):
        stage = &cell.stages[index]
        plain[0] += cell.widths[stage.source] * layer.matrices[index].columns / vlen
        transposed[0] += cell.widths[stage.source] * stage_outputs(cell, stage) / vlen


cdef inline Py_ssize_t numbers_fed(const Layer* layer) noexcept nogil:
    """Return how many numbers of each row enter the lanes: those of x, or else of W x + b."""
    return layer.inputs if layer.feed == FEATURES else layer.input.width


cdef double steps_for(const Batch* batch, Py_ssize_t lanes) noexcept nogil:
    """Estimate how many steps that many lanes take to get through the batch.

    Sequences of one length go in whole rounds. The more they differ, the fuller the lanes stay.
    """
    cdef double mean = <double>batch.rows / batch.sequences, evenness = mean / batch.longest
    cdef double packed = <double>batch.rows / lanes
    cdef double in_rounds = divide_up(batch.sequences, lanes) * mean
    return max(batch.longest, packed + evenness * (in_rounds - packed))


cdef bint choose(Sharing* sharing, const Forward* run) noexcept nogil:
    """True if transposed lanes would be quicker. If so, set their number in `sharing`."""
    cdef const Batch* batch = &run.batch
    cdef const Cell* cell = &run.layers.cell
    cdef const Kernels* kernels = run.layers.kernels
    cdef Py_ssize_t vlen = kernels.vlen, index, vectors, lanes, best = 0
    cdef double plain = 0, transposed = 0, least = INFINITY, cost
    if sharing.split_products or 2 * batch.sequences < vlen or batch.rows == 0:
        return False
    for index in range(run.layer_count):
        if not multiplies_in_float(&run.layers[index]) or numbers_fed(&run.layers[index]) == 0:
            return False
        add_costs(&run.layers[index], &plain, &transposed)
    transposed += <double>PER_TRANSPOSE * (
        divide_up(numbers_fed(run.layers), vlen) + divide_up(state_width(cell, 0), vlen)
        + (divide_up(cell.layout.saved_width, vlen) if run.saved else 0)
    )
    if run.saved and cell.layout.saved_width < cell.layout.lane_width:
        plain += <double>PER_TRANSPOSE * cell.slots  # each slot is a short copy
    # Each state is copied number by number as its sequence begins and ends.
    transposed += 3.0 * cell.state_count * cell.layout.hidden * run.layer_count * (
        <double>batch.sequences / batch.rows
    )
    plain *= <double>batch.rows / sharing.shares
    for vectors in range(1, kernels.panel_columns // vlen + 1):
        lanes = vectors * vlen
        # Idle lanes cost as much as live ones.
        cost = steps_for(batch, lanes * sharing.shares) * (
            lanes * transposed + <double>PER_STEP * run.layer_count
        )
        if cost < least:
            best, least = lanes, cost
    if not decide(TRANSPOSED_LANES, least < plain and cell.layout.hidden < LEAST_PLAIN_WIDTH):
        return False
    sharing.lanes, sharing.capacity = best, BLOCK_STEPS * best
    return True


cdef void widen(
    CellLayout* layout, const Layer* layer, Py_ssize_t lanes, char* unit_weights
) noexcept nogil:
    """Lay out one wide lane, which holds `lanes` numbers in place of each of the cell's.

    Any unit weights are repeated likewise, into `unit_weights`.
    """
    cdef const CellLayout* cell = &layer.cell.layout
    cdef Py_ssize_t size = layer.kernels.itemsize, i
    layout[0] = cell[0]
    layout.hidden = layout.padded = cell.hidden * lanes
    for i in range(MOST_GATES):
        layout.gate_at[i] = cell.gate_at[i] * lanes
    for i in range(MOST_SLOTS):
        layout.lane_at[i] = layout.product_at[i] = cell.saved_at[i] * lanes
    if layer.cell.unit_weight_rows:
        layout.unit_weights = unit_weights
    for i in range(layer.cell.unit_weight_rows * cell.hidden):
        copy_rows(unit_weights + i * lanes * size, size, layer.weights.unit_weights + i * size, 0,
                  lanes, size)


cdef void lay_out_worker(
    Share* share, Arena* arena, const Forward* run, const Sharing* sharing
) noexcept nogil:
    """Reserve a worker's memory, and set up `share` in it. NULL only reserves the memory."""
    cdef Py_ssize_t features = 0, slots = 0, index
    cdef const Layer* layer
    cdef Worker sizing
    cdef Worker* w = <Worker*>share if share else &sizing
    for index in range(run.layer_count):
        layer = &run.layers[index]
        features = max(features, layer.inputs)
        slots = max(slots, layer.cell.layout.saved_width
                    + layer.cell.unit_weight_rows * layer.cell.layout.hidden)
    reserve(arena, sizeof(Worker))
    w.run, w.unit_bytes = run, sharing.lanes * run.layers.kernels.itemsize
    w.step_bytes = features * w.unit_bytes if run.layer_count > 1 else 0
    w.layer_bytes = slots * w.unit_bytes
    lay_out_plan(&w.share.plan, arena, sharing.lanes, sharing.capacity)
    w.share.plan.most_steps = BLOCK_STEPS  # however few lanes are live
    w.layouts = <CellLayout*>reserve(arena, run.layer_count * sizeof(CellLayout))
    w.tokens = <int64_t*>reserve(arena, sharing.lanes * sizeof(int64_t))
    w.features = reserve(arena, max(features * w.unit_bytes, BLOCK_STEPS * w.step_bytes))
    w.input_rows = reserve(arena, run.layers.input.width * w.unit_bytes)
    w.all_lanes = reserve(arena, run.layer_count * w.layer_bytes)
    if share == NULL:
        return
    memset(w.features, 0, arena.position - <size_t>w.features)  # idle lanes are computed too
    for index in range(run.layer_count):
        layer = &run.layers[index]
        widen(&w.layouts[index], layer, sharing.lanes,
              w.all_lanes + index * w.layer_bytes + layer.cell.layout.saved_width * w.unit_bytes)


cdef inline char* slot_of(const Worker* w, int slot) noexcept nogil:
    return w.lanes + w.layer.cell.layout.saved_at[slot] * w.unit_bytes


cdef void affine(
    Worker* w, const Strided* weight, const char* bias, const char* source, Py_ssize_t depth,
    char* out, Py_ssize_t outputs,
) noexcept nogil:
    """Compute out = bias + weight @ source, where each lane is a column. A NULL bias is zeros."""
    cdef double zero = 0
    cdef const Kernels* kernels = w.layer.kernels
    cdef Panels lanes = Panels(data=<char*>source, depth=depth, columns=w.share.plan.lanes,
                               scales=NULL, offsets=NULL)
    cdef Product product = Product(
        left=weight.data, left_stride=weight.column_stride, left_depth_stride=weight.depth_stride,
        rows=outputs, start=bias, start_stride=kernels.itemsize, start_is_column=True, out=out,
        out_stride=w.unit_bytes, first=0, stop=lanes.columns, last_panel_first=False,
        add_to_out=False, workspace=NULL, left_scales=NULL, prefetch=w.share.prefetch,
    )
    if bias == NULL:
        product.start, product.start_stride = <const char*>&zero, 0
    kernels.multiply[<int>FULL](&lanes, &product)


cdef inline Transposing between(
    const Worker* w, char* matrix, const char* data, Py_ssize_t stride, Py_ssize_t width,
    Py_ssize_t live,
) noexcept nogil:
    """Describe a transpose between `matrix` and this step's rows of one of the caller's arrays."""
    return Transposing(matrix=matrix, columns=w.share.plan.lanes, data=<char*>data, stride=stride,
                       rows=w.share.plan.rows + w.share.visit, count=live, width=width)


cdef void find_input_rows(Worker* w, char* features, Py_ssize_t live) noexcept nogil:
    """Find W x + b for one step."""
    cdef const Layer* layer = w.layer
    cdef Transposing t = between(w, features if layer.feed == FEATURES else w.input_rows, w.run.x,
                                 w.run.x_stride, numbers_fed(layer), live)
    cdef Py_ssize_t i
    if layer.feed == TOKENS:
        for i in range(live):
            w.tokens[i] = (<const int64_t*>w.run.x)[t.rows[i]]
        t.data, t.rows = <char*>layer.table, w.tokens
        t.stride = layer.input.columns * layer.kernels.itemsize
    if w.share.layer_index == 0:
        layer.kernels.rows_to_columns(&t)
    if layer.feed == FEATURES:
        affine(w, &layer.weights.input, layer.input_bias, features, layer.inputs, w.input_rows,
               layer.input.width)


cdef void take_step(Share* share, Step step) noexcept nogil:
    """Take one step: each stage's product and then its kernel. Then write the output rows."""
    cdef Worker* w = <Worker*>share
    cdef const Layer* layer = w.layer
    cdef const Cell* cell = &layer.cell
    cdef const Stage* stage
    cdef char* features = w.features + share.step * w.step_bytes
    cdef Py_ssize_t width
    cdef int index, block, together
    find_input_rows(w, features, step.live)
    for index in range(cell.stage_count):
        stage = &cell.stages[index]
        width = cell.widths[stage.target]
        together = stage.blocks if layer.weights.in_order else 1
        for block in range(stage.blocks // together):
            affine(w, &layer.weights.blocks[index][block], layer.weights.biases[index][block],
                   slot_of(w, stage.source), cell.widths[stage.source],
                   slot_of(w, stage.target + block), together * width)
        if stage.kernels.forward:
            stage.kernels.forward(&w.layouts[share.layer_index], w.input_rows, w.lanes, 1)
    cdef char* output = slot_of(w, cell.states[0])
    cdef Transposing t
    if share.layer_index + 1 < w.run.layer_count:
        memcpy(features, output, state_width(cell, 0) * w.unit_bytes)
        return
    if w.run.y:
        t = between(w, output, w.run.y, w.run.y_stride, state_width(cell, 0), step.live)
        layer.kernels.columns_to_rows(&t)
    if w.run.saved:
        width = cell.layout.saved_width
        t = between(w, w.lanes, w.run.saved, width * layer.kernels.itemsize, width, step.live)
        layer.kernels.columns_to_rows(&t)


cdef bint run_layer(Share* share) noexcept nogil:
    """Take the share's present layer through the block, or through the rest of it."""
    cdef Worker* w = <Worker*>share
    cdef Py_ssize_t index = share.layer_index
    cdef const Layer* layer = &w.run.layers[index]
    cdef LaneState states[MOST_STATES]
    cdef int i
    w.layer, w.lanes = layer, w.all_lanes + index * w.layer_bytes
    for i in range(layer.cell.state_count):
        states[i] = lane_state(
            share, layer, i, slot_of(w, layer.cell.states[i]), layer.kernels.itemsize,
            from_layer(w.run.initial[i], index), from_layer(w.run.final[i], index),
        )
        states[i].unit_stride = w.unit_bytes
    return walk_block(share, layer, states, take_step, True)


cdef bint work(Share* share) noexcept nogil:
    """Take a share through all its blocks. False if it must pause."""
    return take_blocks(share, (<Worker*>share).run, run_layer)
