cimport cython
from numpy cimport ndarray

from seqkern._engine.frames.steps cimport FramePlan


@cython.final
cdef class BoundPlan:
    cdef FramePlan plan
    cdef ndarray stored
    cdef list kept  # whatever else the plan points into
    cdef readonly tuple port_sizes
    cdef readonly Py_ssize_t inputs  # the first ports, which no step writes
    cdef readonly bint has_lookups
