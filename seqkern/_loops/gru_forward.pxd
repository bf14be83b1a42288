from seqkern._loops.batch cimport Batch
from seqkern._loops.gru_layer cimport Layer
from seqkern._loops.memory cimport Status
from seqkern._loops.states cimport States

# Layers of one size and direction, each feeding the next, and the arrays of one run through them.
cdef struct Forward:
    const Layer* layers
    Py_ssize_t layer_count
    Batch batch
    const char* x
    Py_ssize_t x_stride
    States initial
    States final  # out; may be `initial` itself
    char* y  # out, or NULL
    Py_ssize_t y_stride
    char* saved  # out, or NULL: the last layer's lane at each row, without padding

cdef Status run_forward(const Forward* forward) noexcept nogil
