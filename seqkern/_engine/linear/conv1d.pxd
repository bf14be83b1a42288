from seqkern._base.status cimport Status
from seqkern._engine.linear.dense cimport DenseLayer

# Which steps of a signal each result reads. The signal is padded with zeros at both ends.
cdef struct Windows:
    Py_ssize_t steps
    Py_ssize_t hop  # at most `steps`
    Py_ssize_t padding_before
    Py_ssize_t padding_after

# A convolution, as a float32 dense layer whose input row is one window. That row holds the window's
# steps in order, each with its channels side by side.
cdef struct Convolution:
    const DenseLayer* layer
    Windows windows
    const float* x  # (signals, channels, length)
    Py_ssize_t signals
    Py_ssize_t length
    float* y  # out: (signals, the layer's outputs, window_count)

cdef Status run_convolution(const Convolution* convolution) noexcept nogil


cdef inline Py_ssize_t window_count(const Windows* windows, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t spare = length + windows.padding_before + windows.padding_after - windows.steps
    return 0 if spare < 0 else spare // windows.hop + 1
