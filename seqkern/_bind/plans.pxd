cimport cython
from numpy cimport ndarray

from seqkern._engine.frames.steps cimport FramePlan


@cython.final
cdef class BoundPlan:
    cdef FramePlan plan
    cdef ndarray stored
    cdef list kept  # whatever else the plan points into
    cdef tuple port_sizes
    cdef Py_ssize_t inputs  # the first ports, which no step writes
    cdef bint has_lookups
