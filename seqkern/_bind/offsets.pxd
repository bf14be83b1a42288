cimport cython
from numpy cimport ndarray

from seqkern._bind.results cimport Shape
from seqkern._engine.ragged.batch cimport Batch


@cython.final
cdef class Offsets:
    cdef ndarray given  # the caller's, kept to check that no output overlaps it
    cdef ndarray array, step_offsets  # what `batch` points into
    cdef Batch batch


cdef Offsets read_offsets(offsets, Py_ssize_t rows, str values_name)
cdef ndarray as_rows(values, str name)
cdef int shape_with_rows(Shape* shape, Py_ssize_t rows, ndarray like, int row_axis) except -1
