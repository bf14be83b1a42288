cimport cython
from numpy cimport ndarray

from seqkern._engine.rnn.layer cimport Layer
from seqkern._engine.rnn.walk cimport States
from seqkern._simd.table cimport Precision


@cython.final
cdef class BoundLayer:
    cdef Layer layer
    cdef int kind
    cdef bint owns_memory
    cdef object kept  # whatever else the layer points into
    cdef Py_ssize_t vocabulary  # the number of tokens, if it takes them
    cdef readonly tuple weights  # indexed by Parameter

    cdef int read_options(self, gate_activation, activation, clip, bint numbered) except -1
    cdef int prepare(self, bint in_place) except -1


cdef BoundLayer new_layer(int kind, Py_ssize_t inputs)
cdef BoundLayer borrowed_layer(str cell, list weights, Precision precision)
cdef States as_states(
    ndarray states, str name, Py_ssize_t layers, Py_ssize_t sequences, Py_ssize_t width
) except *
