from seqkern._loops.batch cimport Batch
from seqkern._loops.gru_layer cimport Layer
from seqkern._loops.memory cimport Status
from seqkern._loops.states cimport States

# One layer's forward pass, and the arrays of its gradients. Weights are in PyTorch's layout.
cdef struct Backward:
    const Layer* layer
    const char* weight_ih
    const char* weight_hh
    Batch batch
    const char* x
    States initial
    const char* saved  # followed by a readable vector
    const char* grad_y  # or NULL for zeros
    Py_ssize_t grad_y_stride
    States grad_final
    # out
    char* grad_x  # or NULL
    States grad_initial
    char* grad_weight_ih
    char* grad_weight_hh
    char* grad_bias_ih
    char* grad_bias_hh

cdef Status run_backward(const Backward* run) noexcept nogil
