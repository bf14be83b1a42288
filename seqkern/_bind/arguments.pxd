cimport numpy as cnp
from libc.stdint cimport int64_t
from numpy cimport NPY_FLOAT32, PyArray_BYTES, ndarray

from seqkern._engine.ragged.indices cimport Indices
from seqkern._simd.table cimport Kernels


cdef extern from "Python.h" nogil:
    void* PyEval_SaveThread()
    void PyEval_RestoreThread(void* state)

cdef enum:
    # Shorter work keeps the GIL: beside one busy Python thread, getting it back takes 5 ms.
    GIL_NANOSECONDS = 20_000

# The tables of the target in use, which _core sets at import.
cdef const Kernels* KERNELS32
cdef const Kernels* KERNELS64

cdef int refuse_results(value, str name) except -1
cdef ndarray as_array(value, str name, too_large=*)
cdef ndarray callers_array(value, str name, too_large=*)
cdef ndarray as_plain(ndarray array)
cdef ndarray converted(ndarray array, int kind)
cdef int arithmetic_type(ndarray array, str name) except -1
cdef int common_type(ndarray first, str first_name, ndarray second, str second_name) except -1
cdef ndarray as_real(ndarray array, str name, int kind)
cdef str entry(ndarray array, str name, Py_ssize_t position)
cdef ndarray as_integers(ndarray array, str name, too_large)
cdef ndarray read_integers(value, str name, too_large)
cdef ndarray as_column(ndarray array, str name, str rows, str hint=*)
cdef Py_ssize_t find_outside(ndarray integers, int64_t low, int64_t stop) noexcept
cdef int check_range(ndarray integers, str name, int64_t low, int64_t stop, str unit) except -1
cdef ndarray checked_copy(ndarray integers, str name, int64_t stop, str unit)
cdef ndarray own_copy(ndarray converted, ndarray given)
cdef ndarray frozen_copy(ndarray array, str name, int kind)
cdef double read_number(value, str name) except? -1
cdef object read_integer(value, str name)
cdef int read_axis(value, int ndim) except -1
cpdef int read_activation(value, str name, bint numbered) except -1
cpdef bint read_flag(value, str name) except -1
cdef double read_clip(value) except -1
cdef int read_precision(value) except -1


cdef inline tuple shape_of(ndarray array):
    return (<object>array).shape


cdef inline char* data_of(ndarray array) noexcept:
    if array is None:
        return NULL
    return PyArray_BYTES(array)


cdef inline bint is_blank(ndarray array) noexcept:
    """True for shape (0,): what an empty list becomes, which says nothing of type or row shape."""
    return array.ndim == 1 and array.shape[0] == 0


cdef inline bint is_native(ndarray array) except -1:
    return cnp.PyArray_ISNOTSWAPPED(array) if cnp.PyArray_ISNUMBER(array) else array.descr.isnative


cdef inline cnp.dtype native_dtype(ndarray array):
    return array.descr if is_native(array) else array.descr.newbyteorder("=")


cdef inline bint is_plain(ndarray array) except -1:
    """True if the array is in C order and native byte order."""
    return cnp.PyArray_IS_C_CONTIGUOUS(array) and is_native(array)


cdef inline bint is_ready(ndarray array, int kind) except -1:
    """True if the engine can read the array as it is: plain, aligned and of type `kind`."""
    return cnp.PyArray_TYPE(array) == kind and is_plain(array) and cnp.PyArray_ISALIGNED(array)


cdef inline ndarray as_type(ndarray array, int kind):
    """Convert an array so that is_ready() holds. One that is ready already is not copied."""
    if is_ready(array, kind):
        return array
    return converted(array, kind)


cdef inline Indices indices_of(ndarray integers) noexcept:
    """Describe an array from as_integers() to the engine."""
    return Indices(PyArray_BYTES(integers), cnp.PyArray_ITEMSIZE(integers) == 8)


cdef inline int64_t* int64_data(ndarray array) noexcept:
    return <int64_t*>PyArray_BYTES(array)


cdef inline const Kernels* kernels_for(int kind) noexcept:
    return KERNELS32 if kind == NPY_FLOAT32 else KERNELS64


cdef inline void* release_gil_for(double nanoseconds) noexcept:
    """Release the GIL if about that much work repays it. Touch no object until take_gil()."""
    if nanoseconds < <double>GIL_NANOSECONDS:
        return NULL
    return PyEval_SaveThread()


cdef inline void take_gil(void* released) noexcept:
    """Take the GIL back, if the release_gil_for() that returned `released` let it go."""
    if released:
        PyEval_RestoreThread(released)
