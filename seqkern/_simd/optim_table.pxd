# What a target offers the engine for optimisers. Conventions are as in table.pxd.

from libc.stdint cimport int64_t

# With g the clipped gradient plus weight_decay * p, and m and v the optimiser's arrays:
cdef enum Rule:
    PLAIN  # p -= lr * g
    MOMENTUM  # m = beta1 * m + g; p -= lr * m
    ADAGRAD  # v += g * g; p -= lr * g / (sqrt(v) + eps)
    ADAM  # m and v are moving averages of g and g * g; p -= lr * m / (sqrt(v) + eps)

# One step for one parameter.
cdef struct Update:
    Rule rule
    char* param
    char* mean  # m
    char* squares  # v
    const char* grad  # `count` rows
    const int64_t* rows  # where they belong, all different; NULL for one number a row, in order
    Py_ssize_t count
    Py_ssize_t width
    double grad_scale
    double lr
    double beta1
    double beta2
    double eps
    double weight_decay
    double shrinkage  # the share of p that a decoupled decay takes off first

cdef struct OptimKernels:
    double (*sum_squares)(const char*, Py_ssize_t) noexcept nogil
    void (*update)(const Update*, Py_ssize_t, Py_ssize_t) noexcept nogil  # a range of its rows
