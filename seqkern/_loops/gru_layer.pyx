"""Prepares a GRU's weights for the loops that run it."""

from libc.stdint cimport uint64_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset

from seqkern._loops.matmul cimport (
    fill_matrix,
    lay_out_matrix,
    multiply,
    plain_product,
    workspace_bytes,
)
from seqkern._loops.memory cimport Arena, allocate, reserve, round_up
from seqkern._loops.platform cimport flush_subnormals, set_float_mode
from seqkern._loops.threads cimport run_chunks, team_size
from seqkern._simd.table cimport FULL, INT8, Product

# Rows of a table to project at once: they stay in the cache while the panels pass over them.
cdef Py_ssize_t TABLE_BLOCK = 96


cdef void lay_out_layer(
    Layer* layer, Arena* arena, Py_ssize_t inputs, bint few_rows
) noexcept nogil:
    cdef const Kernels* kernels = layer.kernels
    cdef Py_ssize_t hidden = layer.rule.hidden
    layer.input_bias = reserve(arena, layer.rule.projected_width * kernels.itemsize)
    layer.recurrent_bias = reserve(arena, 3 * layer.rule.padded * kernels.itemsize)
    lay_out_matrix(&layer.input, arena, kernels, inputs, 3 * hidden, 1, few_rows, layer.precision)
    lay_out_matrix(&layer.recurrent, arena, kernels, hidden, hidden, 2 + layer.rule.reset_after,
                   few_rows, layer.precision)
    lay_out_matrix(&layer.candidate, arena, kernels, hidden,
                   0 if layer.rule.reset_after else hidden, 1, few_rows, layer.precision)


cdef void fill_biases(const Layer* layer, const Weights* weights) noexcept nogil:
    cdef Py_ssize_t size = layer.kernels.itemsize, hidden = layer.rule.hidden, gate
    cdef Py_ssize_t slot = layer.rule.padded * size
    memset(layer.input_bias, 0, layer.rule.projected_width * size)
    if weights.input_bias:
        memcpy(layer.input_bias, weights.input_bias, 3 * hidden * size)
    memset(layer.recurrent_bias, 0, 3 * slot)
    for gate in range(3):
        if weights.recurrent_bias[gate]:
            memcpy(layer.recurrent_bias + gate * slot, weights.recurrent_bias[gate], hidden * size)


cdef bint prepare_layer(Layer* layer, const Weights* weights, bint few_rows) noexcept nogil:
    """Complete a layer whose kernels, rule, direction and feed are set. False if out of memory.

    With `few_rows` it may borrow the weights. The caller frees layer.allocation.
    """
    cdef Arena arena = Arena(NULL, 0)
    layer.rule.padded = round_up(layer.rule.hidden, layer.kernels.lanes)
    layer.rule.projected_width = round_up(3 * layer.rule.hidden, layer.kernels.lanes)
    lay_out_layer(layer, &arena, weights.inputs, few_rows)
    if not allocate(&arena):
        return False
    layer.allocation = arena.allocation
    lay_out_layer(layer, &arena, weights.inputs, few_rows)
    fill_biases(layer, weights)
    if layer.feed == FEATURES:
        fill_matrix(&layer.input, &weights.input, True)
    fill_matrix(&layer.recurrent, weights.recurrent, True)
    if not layer.rule.reset_after:
        fill_matrix(&layer.candidate, &weights.recurrent[2], True)
    return True


cdef Py_ssize_t layer_workspace(const Layer* layer, Py_ssize_t rows) noexcept nogil:
    return max(workspace_bytes(&layer.input, rows), workspace_bytes(&layer.recurrent, rows),
               workspace_bytes(&layer.candidate, rows))


cdef Py_ssize_t weight_size(const Layer* layer) noexcept nogil:
    """Bytes per recurrent weight."""
    cdef Precision precision = layer.recurrent.panels.precision
    return layer.kernels.itemsize if precision == FULL else 1 if precision == INT8 else 2


cdef double nanoseconds_per_row(const Layer* layer) noexcept nogil:
    """A rough cost, for choosing a team: 200 bytes of weights a nanosecond, plus the gates."""
    cdef Py_ssize_t depth = layer.rule.hidden + 16
    if layer.feed == FEATURES:
        depth += layer.input.panels.depth
    return 10 + 3.0 * layer.rule.padded * depth * weight_size(layer) / 200


cdef struct TableJob:
    const Layer* layer
    const char* embeddings
    char* table
    char* workspaces
    Py_ssize_t workspace_bytes


cdef void project_tokens(void* task, Py_ssize_t first, Py_ssize_t stop, int thread) noexcept nogil:
    cdef TableJob* job = <TableJob*>task
    cdef const Matrix* matrix = &job.layer.input
    cdef Py_ssize_t left_stride = matrix.panels.depth * matrix.kernels.itemsize
    cdef Py_ssize_t out_stride = matrix.panels.columns * matrix.kernels.itemsize
    cdef Product product
    cdef uint64_t mode = flush_subnormals()  # as the engine does, for the same bits
    while first < stop:
        product = plain_product(
            matrix, job.embeddings + first * left_stride, left_stride,
            min(TABLE_BLOCK, stop - first), job.layer.input_bias, 0, job.table + first * out_stride,
            out_stride,
        )
        product.workspace = job.workspaces + thread * job.workspace_bytes
        multiply(matrix, &product)
        first += TABLE_BLOCK
    set_float_mode(mode)


cdef bint project_table(
    const Layer* layer, const char* embeddings, Py_ssize_t tokens, char* table
) noexcept nogil:
    """False if out of memory."""
    cdef int threads = team_size(tokens * nanoseconds_per_row(layer) / 2, tokens // TABLE_BLOCK)
    cdef Py_ssize_t each = workspace_bytes(&layer.input, TABLE_BLOCK)
    cdef Arena arena = Arena(NULL, threads * each)
    if not allocate(&arena):
        return False
    cdef TableJob job = TableJob(layer, embeddings, table, reserve(&arena, 0), each)
    run_chunks(project_tokens, &job, tokens, TABLE_BLOCK, threads)
    free(arena.allocation)
    return True
