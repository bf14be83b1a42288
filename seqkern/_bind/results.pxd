cimport numpy as cnp
from numpy cimport NPY_FLOAT32, ndarray, npy_intp

from seqkern._base.status cimport OUT_OF_MEMORY, RAISED, Status


cdef extern from "numpy/arrayobject.h":
    enum:
        NPY_MAXDIMS

cdef enum:
    # From this size on, malloc always takes new pages from the system, which are zero already.
    FRESH_BYTES = 32 << 20

# A shape that is built without touching Python objects.
cdef struct Shape:
    int ndim
    npy_intp dims[NPY_MAXDIMS]

cdef cnp.dtype INT64, FLOAT32, FLOAT64

cdef tuple as_tuple(const Shape* shape)
cdef bint has_shape(ndarray array, const Shape* shape) noexcept
cdef Py_ssize_t bytes_from(ndarray array, int axis) noexcept
cdef ndarray new_array(const Shape* shape, cnp.dtype dtype)
cdef ndarray new_zeros_if_free(const Shape* shape, cnp.dtype dtype)
cdef ndarray new_matrix(Py_ssize_t rows, Py_ssize_t columns, cnp.dtype dtype)
cdef ndarray new_vector(Py_ssize_t size, cnp.dtype dtype)
cdef ndarray as_target(value, str name)
cdef ndarray as_real_target(value, str name)
cdef ndarray output(out, const Shape* shape, cnp.dtype dtype, str name=*)
cdef int check_apart(ndarray target, str name, ndarray source, str source_name) except -1
cdef ndarray read_gradient(value, str name, const Shape* shape, int kind)
cdef ndarray read_apart(value, str name, ndarray target, str target_name)
cdef ndarray read_as_target(value, str name, ndarray target, str target_name)


cdef inline int raise_for(Status status) except -1:
    """Turn the engine's status into an exception. With RAISED, one is already set."""
    if status == OUT_OF_MEMORY:
        raise MemoryError("no memory for scratch space")
    return -1 if status == RAISED else 0


cdef inline int extend(Shape* shape, const npy_intp* dims, int count) except -1:
    cdef int i
    if shape.ndim + count > NPY_MAXDIMS:
        raise ValueError(f"the result would have {shape.ndim + count} axes, more than NumPy allows")
    for i in range(count):
        shape.dims[shape.ndim + i] = dims[i]
    shape.ndim += count
    return 0


cdef inline int append(Shape* shape, npy_intp size) except -1:
    return extend(shape, &size, 1)


cdef inline Py_ssize_t row_width(ndarray array) noexcept:
    """Count the items in one row."""
    return cnp.PyArray_MultiplyList(array.shape + 1, array.ndim - 1)


cdef inline cnp.dtype dtype_for(int kind):
    return FLOAT32 if kind == NPY_FLOAT32 else FLOAT64
