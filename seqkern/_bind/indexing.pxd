from numpy cimport ndarray

from seqkern._bind.results cimport Shape
from seqkern._engine.ragged.indices cimport Selection
from seqkern._engine.ragged.scatter cimport Scatter

cdef Selection select_rows(ndarray rows, Py_ssize_t count, Py_ssize_t table_rows) noexcept
cdef Scatter plain_scatter(Selection selection, Py_ssize_t width, ndarray source) noexcept
cdef int scatter_into(ndarray target, Scatter job) except -1
cdef ndarray scatter_into_zeros(const Shape* shape, Scatter job)
cdef tuple unique_rows(const Selection* selection)
