cimport cython
from numpy cimport ndarray

from seqkern._bind.recurrent cimport Call, Network
from seqkern._engine.ragged.batch cimport Batch


@cython.final
cdef class Tape:
    cdef Network network
    cdef Call call
    cdef ndarray saved

    cdef object shaped_like_initial(self, ndarray gradient, int index)
    cdef tuple gradients(self, grad_y, tuple grad_final, bint for_x)


cdef bint blas_suits(layers, const Batch* batch) except -1
