"""Prepares a layer's weights for the passes that run it."""

from libc.string cimport memcpy, memset

from seqkern._base.arena cimport allocate_lasting, release, reserve, round_up
from seqkern._engine.linear.dense cimport DenseProduct, run_dense
from seqkern._engine.linear.matrix cimport (
    fill_matrix,
    lay_out_matrix,
    release_matrix,
    workspace_bytes,
)
from seqkern._engine.rnn.cell cimport (
    BIAS_HH,
    BIAS_IH,
    UNIT_WEIGHTS,
    WEIGHT_HH,
    WEIGHT_IH,
    Stage,
    join_first_product,
    place_slots,
    stage_outputs,
)
from seqkern._simd.cell_table cimport IDENTITY
from seqkern._simd.table cimport FULL, INT8


cdef void point_at_arrays(Layer* layer, const char** arrays) noexcept nogil:
    """Describe contiguous arrays, listed by Parameter, whose matrices have a row per output."""
    cdef const Cell* cell = &layer.cell
    cdef const Stage* stage
    cdef Weights* weights = &layer.weights
    cdef Py_ssize_t size = layer.kernels.itemsize, row_bytes, first_row
    cdef int index, block
    memset(weights, 0, sizeof(Weights))
    weights.input = Strided(arrays[<int>WEIGHT_IH], size, layer.inputs * size)
    weights.input_bias, weights.unit_weights = arrays[<int>BIAS_IH], arrays[<int>UNIT_WEIGHTS]
    weights.in_order = True
    for index in range(cell.gates):
        weights.in_order &= cell.layout.gate_at[index] == index * cell.layout.hidden
    for index in range(cell.stage_count):
        stage = &cell.stages[index]
        row_bytes = cell.widths[stage.source] * size
        for block in range(stage.blocks):
            first_row = 0
            if stage.weight == WEIGHT_HH:
                first_row = cell.layout.gate_at[stage.first_block + block]
                if arrays[<int>BIAS_HH]:
                    weights.biases[index][block] = arrays[<int>BIAS_HH] + first_row * size
            weights.blocks[index][block] = Strided(
                arrays[<int>stage.weight] + first_row * row_bytes, size, row_bytes
            )


cdef void estimate_cost(Layer* layer) noexcept nogil:
    """Set row_nanoseconds and recurrent_bytes.

    A product gets through about 200 bytes of weights a nanosecond, and a gate's activation costs as
    much as 16 more inputs.
    """
    cdef const Cell* cell = &layer.cell
    cdef const Stage* stage
    cdef Py_ssize_t size = layer.kernels.itemsize, weights = 0, depth = 16
    cdef int index
    if layer.memory.allocation and layer.matrices[0].precision != FULL:
        size = 1 if layer.precision == INT8 else 2
    for index in range(cell.stage_count):
        stage = &cell.stages[index]
        weights += cell.widths[stage.source] * stage.blocks * round_up(
            cell.widths[stage.target], layer.kernels.vlen
        )
    if layer.feed == FEATURES:
        depth += layer.inputs
    layer.recurrent_bytes = weights * size
    layer.row_nanoseconds = 10 + (weights + cell.gates * cell.layout.padded * depth) * size / 200.0


cdef bint joins_gates(const Layer* layer) noexcept nogil:
    """True if the first stage's gates can be one block, which is narrower for lack of padding."""
    cdef const Stage* stage = &layer.cell.stages[0]
    cdef Py_ssize_t width = layer.cell.widths[stage.target], vlen = layer.kernels.vlen
    return layer.weights.in_order and (
        round_up(stage.blocks * width, vlen) < stage.blocks * round_up(width, vlen)
    )


cdef void lay_out_layer(Layer* layer, bint in_place) noexcept nogil:
    cdef const Kernels* kernels = layer.kernels
    cdef Cell* cell = &layer.cell
    cdef Arena* arena = &layer.memory
    cdef const Stage* stage
    cdef int index, blocks
    lay_out_matrix(&layer.input, arena, kernels, layer.inputs, cell.gates * cell.layout.hidden, 1,
                   in_place, layer.precision)
    layer.input_bias = reserve(arena, layer.input.columns * kernels.itemsize)
    for index in range(cell.stage_count):
        stage = &cell.stages[index]
        blocks = 1 if index == 0 and joins_gates(layer) else stage.blocks
        lay_out_matrix(&layer.matrices[index], arena, kernels, cell.widths[stage.source],
                       stage_outputs(cell, stage) // blocks, blocks, in_place, layer.precision)
        layer.biases[index] = reserve(arena, layer.matrices[index].columns * kernels.itemsize)
    if cell.unit_weight_rows:
        cell.layout.unit_weights = reserve(
            arena, cell.unit_weight_rows * cell.layout.padded * kernels.itemsize
        )


cdef void copy_padded(
    const Layer* layer, char* rows, Py_ssize_t row, const char* source, Py_ssize_t width
) noexcept nogil:
    """Fill one of some padded rows from `source`, or with zeros if that is NULL."""
    cdef Py_ssize_t size = layer.kernels.itemsize
    cdef Py_ssize_t stride = round_up(width, layer.kernels.vlen) * size
    memset(rows + row * stride, 0, stride)
    if source:
        memcpy(rows + row * stride, source, width * size)


cdef bint prepare_layer(Layer* layer, bint in_place) noexcept nogil:
    """Complete a layer whose fields up to `weights` are set. False if out of memory.

    The weights must outlive the layer, and after success the caller must call release_layer().
    """
    cdef const Cell* cell = &layer.cell
    cdef const Weights* weights = &layer.weights
    cdef Py_ssize_t hidden = cell.layout.hidden
    cdef int index, block
    cdef bint filled = True
    layer.memory = Arena(NULL, 0)
    place_slots(&layer.cell, layer.kernels)
    if joins_gates(layer):
        join_first_product(&layer.cell, layer.kernels)
    lay_out_layer(layer, in_place)
    if not allocate_lasting(&layer.memory):
        return False
    lay_out_layer(layer, in_place)
    copy_padded(layer, layer.input_bias, 0, weights.input_bias, layer.input.width)
    if layer.feed == FEATURES:
        filled = fill_matrix(&layer.input, &weights.input, True)
    for index in range(cell.stage_count):
        filled &= fill_matrix(&layer.matrices[index], weights.blocks[index], True)
        for block in range(layer.matrices[index].count):
            copy_padded(layer, layer.biases[index], block, weights.biases[index][block],
                        layer.matrices[index].width)
    for block in range(cell.unit_weight_rows):
        copy_padded(layer, <char*>cell.layout.unit_weights, block,
                    weights.unit_weights + block * hidden * layer.kernels.itemsize, hidden)
    estimate_cost(layer)
    if not filled:
        release_layer(layer)
    return filled


cdef void release_layer(Layer* layer) noexcept nogil:
    cdef int index
    if layer.feed == FEATURES:
        release_matrix(&layer.input)
    for index in range(layer.cell.stage_count):
        release_matrix(&layer.matrices[index])
    release(&layer.memory)


cdef Py_ssize_t layer_workspace(const Layer* layer, Py_ssize_t rows) noexcept nogil:
    """Return the bytes of workspace that any of the layer's products needs for that many rows."""
    cdef Py_ssize_t most = 0
    cdef int index
    if layer.precision != FULL:
        most = workspace_bytes(&layer.input, rows)
        for index in range(layer.cell.stage_count):
            most = max(most, workspace_bytes(&layer.matrices[index], rows))
    return most


cdef Status embed_layer(
    Layer* layer, const char* embeddings, Py_ssize_t tokens, char* table
) noexcept nogil:
    """Fill `table` with each token's input row, and have the layer take tokens."""
    cdef Py_ssize_t size = layer.kernels.itemsize
    cdef DenseProduct dense = DenseProduct(
        matrix=&layer.input, dots=NULL, bias=layer.input_bias, activation=IDENTITY, x=embeddings,
        x_stride=layer.inputs * size, rows=tokens, out=table, out_stride=layer.input.columns * size,
        out_width=layer.input.columns, interruptible=True,
    )
    layer.feed, layer.table = TOKENS, table
    estimate_cost(layer)
    return run_dense(&dense)
