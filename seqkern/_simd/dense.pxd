# The elementwise end of a dense layer.

from libc.math cimport INFINITY
from libc.string cimport memcpy

from seqkern._simd.activations cimport Bounds, activate, argument_limit
from seqkern._simd.cell_table cimport SIGMOID, TANH, Activation
from seqkern._simd.table cimport Activating
from seqkern._simd.vector cimport VLEN, load, real, store, vec


cdef inline void activate_rows_with(Activation kind, Activating a) noexcept nogil:
    cdef Bounds limit = argument_limit(kind, INFINITY)
    cdef Py_ssize_t row, block, last = a.width - VLEN
    cdef const real* source
    cdef real* target
    cdef real narrow[VLEN]
    cdef vec tail
    for row in range(a.rows):
        source = <const real*>(a.source + row * a.source_stride)
        target = <real*>(a.target + row * a.target_stride)
        if last < 0:
            store(narrow, activate(kind, limit, load(source)))
            memcpy(target, narrow, a.width * sizeof(real))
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
