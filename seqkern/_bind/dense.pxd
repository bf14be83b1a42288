cimport cython
from numpy cimport ndarray

from seqkern._bind.results cimport Shape
from seqkern._engine.linear.dense cimport DenseLayer
from seqkern._engine.linear.matrix cimport Matrix

cdef tuple count_rows(const Matrix* matrix)


@cython.final
cdef class BoundDense:
    cdef DenseLayer layer
    cdef int kind
    cdef object kept  # what BLAS, or a finer format, may yet read
    cdef readonly tuple weights
    cdef readonly str activation, precision

    cdef ndarray read_x(self, ndarray given, Shape* result)
    cdef int execute(self, ndarray x, ndarray y, Py_ssize_t rows) except -1
