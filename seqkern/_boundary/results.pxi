# What a call gives back: new arrays, the caller's own once checked, or a loop's failure.

from cpython.exc cimport PyErr_CheckSignals

from seqkern._loops.memory cimport INTERRUPTED, OUT_OF_MEMORY, Status

# From this size on, malloc always takes new pages from the system, which are zero already.
cdef Py_ssize_t FRESH_BYTES = 32 << 20

cdef extern from "numpy/arrayobject.h":
    enum:
        NPY_MAXDIMS


cdef int raise_for(Status status) except -1:
    if status == OUT_OF_MEMORY:
        raise MemoryError("no memory for scratch space")
    # After an interruption, the signal handler's exception is already set.
    return -1 if status == INTERRUPTED else 0


cdef int check_between_passes() except -1:
    """Each of a call's many passes may be too short to look for Ctrl-C itself."""
    return PyErr_CheckSignals()


# A shape that is built without touching Python objects.
cdef struct Shape:
    int ndim
    npy_intp dims[NPY_MAXDIMS]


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
    """The size of one block of the axes from `axis` on."""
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
    except ValueError:  # NumPy's word for a size past the address space
        raise MemoryError(f"cannot allocate shape {as_tuple(shape)} of {dtype}") from None


cdef ndarray new_zeros_if_free(const Shape* shape, cnp.dtype dtype):
    """Zeros from FRESH_BYTES on. The caller's threads clear a smaller array faster."""
    cdef ndarray array = new_array(shape, dtype)
    return array if cnp.PyArray_NBYTES(array) < FRESH_BYTES else np.zeros(shape_of(array), dtype)


cdef ndarray new_matrix(Py_ssize_t rows, Py_ssize_t columns, cnp.dtype dtype):
    cdef Shape shape
    shape.ndim, shape.dims[0], shape.dims[1] = 2, rows, columns
    return new_array(&shape, dtype)


cdef ndarray new_vector(Py_ssize_t size, cnp.dtype dtype):
    cdef Shape shape
    shape.ndim, shape.dims[0] = 1, size
    return new_array(&shape, dtype)


cdef ndarray as_target(value, str name):
    """An array that a loop may write, never a copy."""
    if not cnp.PyArray_Check(value):
        raise TypeError(f"{name} must be a NumPy array, not {type(value).__name__}")
    cdef ndarray array = as_array(value, name)
    if not cnp.PyArray_ISWRITEABLE(array):
        raise ValueError(f"{name} is read-only")
    if not cnp.PyArray_IS_C_CONTIGUOUS(array):
        raise ValueError(f"{name} must be C-contiguous, but has strides {value.strides}")
    return array


cdef ndarray as_real_target(value, str name):
    """An array to update in place. Its type is the type of the arithmetic."""
    cdef ndarray array = as_target(value, name)
    cdef int kind = cnp.PyArray_TYPE(array)
    if kind != NPY_FLOAT32 and kind != NPY_FLOAT64 or not cnp.PyArray_ISNOTSWAPPED(array):
        raise TypeError(f"{name} must be float32 or float64, not {array.dtype}")
    if not cnp.PyArray_ISALIGNED(array):
        raise ValueError(f"{name} is not aligned to its item size")
    return array


cdef ndarray output(out, const Shape* shape, cnp.dtype dtype):
    """The array that receives a result: a new one, or the caller's `out` once checked."""
    if out is None:
        return new_array(shape, dtype)
    cdef ndarray array = as_target(out, "out")
    if array.descr is not dtype and array.descr != dtype:
        raise TypeError(f"out must have dtype {dtype}, not {array.dtype}")
    if not has_shape(array, shape):
        raise ValueError(f"out must have shape {as_tuple(shape)}, not {shape_of(array)}")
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


cdef cnp.dtype INT64 = np.dtype(np.int64)
cdef cnp.dtype FLOAT32 = np.dtype(np.float32)
cdef cnp.dtype FLOAT64 = np.dtype(np.float64)


cdef inline cnp.dtype dtype_for(int kind):
    return FLOAT32 if kind == NPY_FLOAT32 else FLOAT64
