from seqkern._base.status cimport Status
from seqkern._engine.ragged.batch cimport Batch
from seqkern._engine.rnn.layer cimport Layer
from seqkern._engine.rnn.walk cimport States
from seqkern._simd.cell_table cimport MOST_STATES

# Layers of one direction, each feeding the next, and the arrays of one pass through them.
cdef struct Forward:
    const Layer* layers
    Py_ssize_t layer_count
    Batch batch
    const char* x
    Py_ssize_t x_stride
    States initial[MOST_STATES]
    States final[MOST_STATES]  # out; may be `initial` itself
    char* y  # out, or NULL
    Py_ssize_t y_stride
    char* saved  # out, or NULL: the last layer's saved rows
    bint interruptible  # if not, the pass never takes the GIL

cdef Status run_forward(const Forward* forward) noexcept nogil
