# What a target offers the engine for pooling and softmax. Conventions are as in table.pxd.

from libc.stdint cimport int64_t

cdef enum PoolMode:
    SUM
    MEAN
    MAX

# A ragged batch whose row k is weights[k] * values[index[k]].
cdef struct Bags:
    PoolMode mode
    const char* values
    Py_ssize_t width
    const int64_t* offsets
    Py_ssize_t rows
    const int64_t* index  # NULL for k itself
    Py_ssize_t last_value_row
    Py_ssize_t rows_ahead  # how far along the index to prefetch; 0 for not at all
    const char* weights  # NULL for ones

# A piece of each of the sequences [first, stop): up to `most_rows` rows, after its first `skip`.
cdef struct Pieces:
    Py_ssize_t first
    Py_ssize_t stop
    Py_ssize_t skip
    Py_ssize_t most_rows

# The gradient of a sum or mean, and the gradients to compute from it.
cdef struct Spreading:
    const char* grad  # a row per sequence
    char* grad_rows  # out: a row per row of the batch
    char* grad_weights  # out

# Softmax down each sequence's rows; or with `grad`, its gradient, and `source` is the softmax.
cdef struct Softmax:
    const char* source
    const char* grad
    char* out
    Py_ssize_t width
    const int64_t* offsets

cdef struct PoolKernels:
    # Writes a row per piece. A mean divides by the length of the whole sequence.
    void (*pool)(const Bags*, const Pieces*, char*) noexcept nogil
    void (*spread)(const Bags*, const Pieces*, const Spreading*) noexcept nogil
    # Given a sequence with rows, and its maxima, finds the first row that holds each.
    void (*find_maxima)(const Bags*, Py_ssize_t, const char*, int64_t*) noexcept nogil
    void (*softmax)(const Softmax*, Py_ssize_t, Py_ssize_t) noexcept nogil
