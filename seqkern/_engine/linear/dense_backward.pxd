from seqkern._base.status cimport Status
from seqkern._simd.cell_table cimport Activation
from seqkern._simd.table cimport Kernels

# A dense layer's forward pass, and the arrays of its gradients. All are contiguous.
cdef struct DenseBackward:
    const Kernels* kernels
    Py_ssize_t rows
    Py_ssize_t inputs
    Py_ssize_t outputs
    Activation activation
    const char* weight  # a row per output
    const char* x
    const char* y  # not read without an activation
    const char* grad_y
    # out
    char* grad_x
    char* grad_weight
    char* grad_bias  # or NULL

cdef Status run_dense_backward(const DenseBackward* run) noexcept nogil
