from seqkern._base.arena cimport Arena
from seqkern._base.status cimport Status
from seqkern._engine.linear.matrix cimport BLAS, Matrix
from seqkern._engine.rnn.cell cimport Cell, state_width
from seqkern._simd.cell_table cimport MOST_GATES, MOST_STAGES
from seqkern._simd.table cimport FULL, Kernels, Precision, Strided

# What the rows given to a layer are.
cdef enum Feed:
    FEATURES  # to be multiplied by the input weights
    TOKENS  # int64 ids of rows in `table`
    INPUT_ROWS  # W x + b, already multiplied

# The caller's weights. A missing bias is NULL.
cdef struct Weights:
    Strided input  # all gates, in the order that the cell's layout gives
    const char* input_bias  # likewise
    Strided blocks[MOST_STAGES][MOST_GATES]
    const char* biases[MOST_STAGES][MOST_GATES]
    bint in_order  # whether each stage's blocks follow each other, as one matrix and one bias
    const char* unit_weights

# One cell in one direction. The backward pass needs only the fields before `input`.
cdef struct Layer:
    const Kernels* kernels
    Cell cell
    Py_ssize_t inputs
    bint reverse
    bint serves_one_pass  # so its weights are packed just before they are used
    Precision precision
    Feed feed
    Weights weights
    double row_nanoseconds  # a rough cost, for choosing a team
    Py_ssize_t recurrent_bytes  # what a step reads of the weights
    Matrix input
    char* input_bias
    Matrix matrices[MOST_STAGES]
    char* biases[MOST_STAGES]
    const char* table  # each token's input row
    Arena memory

cdef void point_at_arrays(Layer* layer, const char** arrays) noexcept nogil
cdef void estimate_cost(Layer* layer) noexcept nogil
cdef bint prepare_layer(Layer* layer, bint in_place) noexcept nogil
cdef void release_layer(Layer* layer) noexcept nogil
cdef Status embed_layer(
    Layer* layer, const char* embeddings, Py_ssize_t tokens, char* table
) noexcept nogil
cdef Py_ssize_t layer_workspace(const Layer* layer, Py_ssize_t rows) noexcept nogil


cdef inline Py_ssize_t output_bytes(const Layer* layer) noexcept nogil:
    return state_width(&layer.cell, 0) * layer.kernels.itemsize


cdef inline Py_ssize_t largest_matrix(const Layer* layer) noexcept nogil:
    """Return how many weights the larger of the input and recurrent matrices has."""
    cdef const Cell* cell = &layer.cell
    return cell.gates * cell.layout.hidden * max(layer.inputs, state_width(cell, 0))


cdef inline bint uses_blas(const Layer* layer) noexcept nogil:
    cdef int last = layer.cell.stage_count - 1
    return (layer.input.backend == BLAS or layer.matrices[0].backend == BLAS
            or layer.matrices[last].backend == BLAS)


cdef inline bint multiplies_in_float(const Layer* layer) noexcept nogil:
    """True if all the layer's products go to the float tile."""
    cdef int last = layer.cell.stage_count - 1
    return not uses_blas(layer) and FULL == max(
        layer.input.precision, layer.matrices[0].precision, layer.matrices[last].precision
    )


cdef inline Py_ssize_t tiles_for(const Layer* layer, Py_ssize_t rows) noexcept nogil:
    """Estimate how many tiles one product of all the gates takes, for that many rows."""
    cdef const Kernels* kernels = layer.kernels
    return rows * layer.cell.layout.input_width // (kernels.tile_rows * kernels.panel_columns)
