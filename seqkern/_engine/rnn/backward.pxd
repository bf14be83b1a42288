from seqkern._base.status cimport Status
from seqkern._engine.ragged.batch cimport Batch
from seqkern._engine.rnn.layer cimport Layer
from seqkern._engine.rnn.walk cimport States
from seqkern._simd.cell_table cimport MOST_STATES

# One layer's forward pass, and the arrays of its gradients. The layer's weights must be as
# point_at_arrays() describes them.
cdef struct Backward:
    const Layer* layer
    bint in_place  # whether BLAS reads the weights where they lie
    Batch batch
    const char* x
    Py_ssize_t x_stride
    States initial[MOST_STATES]
    const char* saved  # followed by a readable vector
    const char* grad_y  # or NULL for zeros
    Py_ssize_t grad_y_stride
    States grad_final[MOST_STATES]
    # out
    char* grad_x  # or NULL
    bint add_to_grad_x
    States grad_initial[MOST_STATES]
    char** gradients  # by Parameter; a bias's may be NULL

cdef Status run_backward(const Backward* run) noexcept nogil
