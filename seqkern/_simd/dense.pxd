# Applies a dense layer's activation, and takes gradients back through it.

from libc.math cimport INFINITY
from libc.string cimport memcpy

from seqkern._simd.activations cimport Bounds, Curve, activate, argument_limit, curve_of, through
from seqkern._simd.cell_table cimport SIGMOID, TANH, Activation
from seqkern._simd.table cimport Activating
from seqkern._simd.vector cimport VLEN, load, real, splat, store, vec


cdef inline void activate_rows_with(Activation kind, Activating a) noexcept nogil:
    cdef Bounds limit = argument_limit(kind, INFINITY, False)
    cdef Py_ssize_t row, block, last = a.width - VLEN
    cdef const real* source
    cdef real* target
    cdef vec tail
    for row in range(a.rows):
        source = <const real*>(a.source + row * a.source_stride)
        target = <real*>(a.target + row * a.target_stride)
        if last < 0:
            tail = splat(0)
            memcpy(&tail, source, a.width * sizeof(real))
            tail = activate(kind, limit, tail)
            memcpy(target, &tail, a.width * sizeof(real))
            continue
        # The last vector may overlap the one before, so it is read first and written last.
        tail = activate(kind, limit, load(source + last))
        for block in range((a.width - 1) // VLEN):
            store(target + block * VLEN, activate(kind, limit, load(source + block * VLEN)))
        store(target + last, tail)


cdef inline void activate_rows(const Activating* job) noexcept nogil:
    if job.activation == SIGMOID:
        activate_rows_with(SIGMOID, job[0])
    elif job.activation == TANH:
        activate_rows_with(TANH, job[0])
    else:
        activate_rows_with(job.activation, job[0])


cdef inline void activation_gradient(
    Activation kind, const char* results, const char* gradients, char* target, Py_ssize_t count
) noexcept nogil:
    """Write the gradients of `count` arguments, from their results and those results' gradients."""
    cdef Curve curve = curve_of(kind, INFINITY)
    cdef Py_ssize_t size = count * sizeof(real), at = 0
    cdef vec result = splat(0), gradient = splat(0)
    while at + <Py_ssize_t>sizeof(vec) <= size:
        store(<real*>(target + at), through(
            curve, load(<const real*>(results + at)), load(<const real*>(gradients + at))
        ))
        at += sizeof(vec)
    memcpy(&result, results + at, size - at)
    memcpy(&gradient, gradients + at, size - at)
    gradient = through(curve, result, gradient)
    memcpy(target + at, &gradient, size - at)
