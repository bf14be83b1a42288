"""Allocates results, and checks the arrays that a call writes into."""

import numpy as np

cimport numpy as cnp
from numpy cimport NPY_FLOAT64, PyArray_BYTES

from seqkern._bind.arguments cimport arithmetic_type, as_array, as_real, as_type, is_blank, shape_of

cnp.import_array()

INT64, FLOAT32, FLOAT64 = np.dtype(np.int64), np.dtype(np.float32), np.dtype(np.float64)
cdef size_t HUGE_PAGE_BYTES = 2 << 20


cdef tuple as_tuple(const Shape* shape):
    return tuple([shape.dims[i] for i in range(shape.ndim)])


cdef bint has_shape(ndarray array, const Shape* shape) noexcept:
    cdef int i
    if array.ndim != shape.ndim:
        return False
    for i in range(shape.ndim):
        if array.shape[i] != shape.dims[i]:
            return False
    return True


cdef Py_ssize_t bytes_from(ndarray array, int axis) noexcept:
    """Count the bytes in one block of the axes from `axis` on. For axis 1, that is a row."""
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(array)
    cdef int i
    for i in range(axis, array.ndim):
        size *= array.shape[i]
    return size


cdef extern from "numpy/arrayobject.h":
    # Unlike NumPy's own declaration, this one does not give away the reference to `dtype`.
    """
    #define new_empty(ndim, dims, dtype) (Py_INCREF(dtype), PyArray_Empty(ndim, dims, dtype, 0))
    """
    object new_empty(int ndim, const npy_intp* dims, cnp.dtype dtype)


cdef ndarray new_array(const Shape* shape, cnp.dtype dtype):
    try:
        return new_empty(shape.ndim, shape.dims, dtype)
    except ValueError:  # what NumPy raises for a size past the address space
        raise MemoryError(f"cannot allocate shape {as_tuple(shape)} of {dtype}") from None


cdef ndarray new_zeros_if_free(const Shape* shape, cnp.dtype dtype):
    """Allocate a result. From FRESH_BYTES up it is zeroed, since fresh pages are zero anyway.

    A smaller one is uninitialised. The caller must clear it, which its threads do faster.
    """
    cdef ndarray array = new_array(shape, dtype)
    cdef Py_ssize_t size = cnp.PyArray_NBYTES(array)
    if size < FRESH_BYTES:
        return array
    # Align to a huge page. An end that lies outside whole huge pages is faulted in small ones, and
    # 512 such faults are a quarter of the time for 64 MB.
    array = np.zeros(size + 2 * HUGE_PAGE_BYTES, np.uint8)
    start = HUGE_PAGE_BYTES - <size_t>PyArray_BYTES(array) % HUGE_PAGE_BYTES
    return np.ndarray(as_tuple(shape), dtype, array, start)


cdef ndarray new_matrix(Py_ssize_t rows, Py_ssize_t columns, cnp.dtype dtype):
    cdef Shape shape
    shape.ndim, shape.dims[0], shape.dims[1] = 2, rows, columns
    return new_array(&shape, dtype)


cdef ndarray new_vector(Py_ssize_t size, cnp.dtype dtype):
    cdef Shape shape
    shape.ndim, shape.dims[0] = 1, size
    return new_array(&shape, dtype)


cdef ndarray as_target(value, str name):
    """Check that a loop may write into the caller's array, and return a view, never a copy."""
    if not cnp.PyArray_Check(value):
        raise TypeError(f"{name} must be a NumPy array, not {type(value).__name__}")
    cdef ndarray array = as_array(value, name)
    if not cnp.PyArray_ISWRITEABLE(array):
        raise ValueError(f"{name} is read-only")
    if not cnp.PyArray_IS_C_CONTIGUOUS(array):
        raise ValueError(f"{name} must be C-contiguous, but has strides {value.strides}")
    return array


cdef ndarray as_real_target(value, str name):
    """Check a float array that is updated in place. Its type is the type of the arithmetic."""
    cdef ndarray array = as_target(value, name)
    cdef int kind = cnp.PyArray_TYPE(array)
    if kind != NPY_FLOAT32 and kind != NPY_FLOAT64 or not cnp.PyArray_ISNOTSWAPPED(array):
        raise TypeError(f"{name} must be float32 or float64, not {array.dtype}")
    if not cnp.PyArray_ISALIGNED(array):
        raise ValueError(f"{name} is not aligned to its item size")
    return array


cdef ndarray output(out, const Shape* shape, cnp.dtype dtype, str name="out"):
    """Return the array that receives a result: a new one, or the caller's `out` once checked."""
    if out is None:
        return new_array(shape, dtype)
    cdef ndarray array = as_target(out, name)
    if array.descr is not dtype and array.descr != dtype:
        raise TypeError(f"{name} must have dtype {dtype}, not {array.dtype}")
    if not has_shape(array, shape):
        raise ValueError(f"{name} must have shape {as_tuple(shape)}, not {shape_of(array)}")
    return array


cdef int check_apart(ndarray target, str name, ndarray source, str source_name) except -1:
    """Refuse a contiguous `target` that shares memory with an input as the caller gave it."""
    cdef char* start = PyArray_BYTES(target)
    cdef bint overlap
    if source is None or cnp.PyArray_SIZE(source) == 0 or cnp.PyArray_SIZE(target) == 0:
        return 0
    if cnp.PyArray_IS_C_CONTIGUOUS(source):
        overlap = (start < PyArray_BYTES(source) + cnp.PyArray_NBYTES(source)
                   and PyArray_BYTES(source) < start + cnp.PyArray_NBYTES(target))
    else:
        overlap = np.shares_memory(target, source)
    if overlap:
        raise ValueError(f"{name} overlaps {source_name}")
    return 0


cdef ndarray read_gradient(value, str name, const Shape* shape, int kind):
    """Check and convert the gradient of a result of that shape and type. None stays None."""
    if value is None:
        return None
    cdef ndarray array = as_real(as_array(value, name), name, kind)
    if not has_shape(array, shape) and not (is_blank(array) and 0 in as_tuple(shape)):
        raise ValueError(f"{name} must have shape {as_tuple(shape)}, not {shape_of(array)}")
    return array


cdef ndarray read_apart(value, str name, ndarray target, str target_name):
    """Check that an input is real and does not overlap `target`, but do not convert it yet."""
    cdef ndarray array = as_array(value, name)
    arithmetic_type(array, name)
    check_apart(target, target_name, array, name)
    return array


cdef ndarray read_as_target(value, str name, ndarray target, str target_name):
    """Check an input as read_apart() does, and convert it to the type of `target`."""
    return as_type(read_apart(value, name, target, target_name), cnp.PyArray_TYPE(target))
