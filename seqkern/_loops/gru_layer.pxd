from seqkern._loops.matmul cimport Matrix
from seqkern._simd.table cimport GateRule, Kernels, Precision, Strided

# What the rows given to a layer are.
cdef enum Feed:
    FEATURES  # to be multiplied by the input weights
    TOKENS  # ids of rows in `table`
    PROJECTED  # already multiplied

# The caller's weights. A missing bias is NULL.
cdef struct Weights:
    Py_ssize_t inputs
    Strided input  # all three gates, in the order that the layer's rule gives
    const char* input_bias  # likewise
    Strided recurrent[3]  # by gate: reset, update, candidate
    const char* recurrent_bias[3]

# One GRU in one direction, ready to run.
cdef struct Layer:
    const Kernels* kernels
    GateRule rule
    bint reverse
    Precision precision
    Feed feed
    Matrix input
    Matrix recurrent  # all three gates if reset_after, else without the candidate
    Matrix candidate  # only if not reset_after
    char* input_bias
    char* recurrent_bias
    const char* table  # each token's projected row
    void* allocation

cdef bint prepare_layer(Layer* layer, const Weights* weights, bint few_rows) noexcept nogil
cdef bint project_table(
    const Layer* layer, const char* embeddings, Py_ssize_t tokens, char* table
) noexcept nogil
cdef Py_ssize_t layer_workspace(const Layer* layer, Py_ssize_t rows) noexcept nogil
cdef Py_ssize_t weight_size(const Layer* layer) noexcept nogil
cdef double nanoseconds_per_row(const Layer* layer) noexcept nogil
