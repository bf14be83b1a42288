# Turns what users pass into arrays that the loops can trust.

import sys

import numpy as np

cimport numpy as cnp
from libc.stdint cimport INT64_MAX, int64_t
from numpy cimport NPY_FLOAT32, NPY_FLOAT64, NPY_INT64, PyArray_BYTES, ndarray, npy_intp

from seqkern._loops.indices cimport Indices, first_outside

cnp.import_array()


cdef inline tuple shape_of(ndarray array):
    return (<object>array).shape


cdef inline char* data_of(ndarray array) noexcept:
    if array is None:
        return NULL
    return PyArray_BYTES(array)


cdef inline bint is_blank(ndarray array) noexcept:
    """Whether this is what an empty list becomes, which says nothing of type or row shape."""
    return array.ndim == 1 and array.shape[0] == 0


cpdef int refuse_masked(value, str name) except -1:
    masked = sys.modules.get("numpy.ma")  # without that import, no masked array exists
    level = [value]
    while masked is not None:
        kinds = set(map(type, level))
        if any([issubclass(kind, masked.MaskedArray) for kind in kinds]):
            raise TypeError(f"{name} is or holds a masked array, whose mask would be lost; "
                            "pass its filled() values")
        if not any([issubclass(kind, (list, tuple)) for kind in kinds]):
            break
        level = [item for part in level if isinstance(part, (list, tuple)) for item in part]
    return 0


cdef int refuse_results(value, str name) except -1:
    """NumPy would stack the arrays of a Ragged, say, whenever their shapes happened to agree."""
    if isinstance(value, tuple) and type(value).__module__.startswith("seqkern."):
        raise TypeError(f"{name} is a whole {type(value).__name__}({', '.join(value._fields)}); "
                        "pass one of its fields, or unpack it with *")
    return 0


cdef ndarray fit_integers(value, ndarray array, str name, too_large):
    """NumPy turns listed integers that share no type into floats or objects. Undo that."""
    items = np.asarray(value, object)
    if not all([isinstance(item, (int, np.integer)) for item in items.flat]):
        return array
    for position, item in enumerate(items.flat):
        if abs(int(item)) > INT64_MAX:
            raise too_large(f"{entry(items, name, position)} is too large")
    return items.astype(np.int64)


cdef ndarray as_array(value, str name, too_large=None):
    """Where integers are wanted, `too_large` is the error for one past 64 bits."""
    cdef ndarray array
    if cnp.PyArray_CheckExact(value):
        array = <ndarray>value
    else:
        refuse_results(value, name)
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} is not one rectangular array; concat() makes a ragged batch "
                             f"of sequences. NumPy says: {error}") from None
        except RuntimeError as error:  # a tensor that needs detach()
            raise TypeError(f"{name} cannot become an array: {error}") from None
        refuse_masked(value, name)
        if too_large and isinstance(value, (list, tuple, int)) and array.dtype.kind in "fO":
            array = fit_integers(value, array, name, too_large) if array.size else array
    if not cnp.PyArray_ISNUMBER(array) and (<object>array).dtype.hasobject:
        iterable = array.ndim == 0 and array is not value and hasattr(value, "__iter__")
        raise TypeError(f"{name} has dtype {array.dtype}, which holds Python objects"
                        + (f"; make a list of the {type(value).__name__}" if iterable else ""))
    return array


cdef inline bint is_native(ndarray array) except -1:
    return cnp.PyArray_ISNOTSWAPPED(array) if cnp.PyArray_ISNUMBER(array) else array.descr.isnative


cdef inline cnp.dtype native_dtype(ndarray array):
    return array.descr if is_native(array) else array.descr.newbyteorder("=")


cdef inline bint is_plain(ndarray array) except -1:
    return cnp.PyArray_IS_C_CONTIGUOUS(array) and is_native(array)


cdef inline bint is_ready(ndarray array, int kind) except -1:
    return cnp.PyArray_TYPE(array) == kind and is_plain(array) and cnp.PyArray_ISALIGNED(array)


cdef ndarray as_plain(ndarray array):
    """C order and native byte order, for loops that only copy."""
    if is_plain(array):
        return array
    return np.asarray(array, native_dtype(array), order="C")


cdef ndarray converted(ndarray array, int kind):
    try:
        return cnp.PyArray_FROM_OTF(array, kind, cnp.NPY_ARRAY_IN_ARRAY | cnp.NPY_ARRAY_FORCECAST)
    except ValueError:  # as in new_array(); a broadcast array can be that large
        raise MemoryError(f"cannot convert an array of shape {shape_of(array)}") from None


cdef inline ndarray as_type(ndarray array, int kind):
    if is_ready(array, kind):
        return array
    return converted(array, kind)


cdef int arithmetic_type(ndarray array, str name) except -1:
    """The float type that `array` computes in."""
    cdef int kind = cnp.PyArray_TYPE(array)
    if kind == NPY_FLOAT32 or kind == cnp.NPY_FLOAT16:
        return NPY_FLOAT32
    if cnp.PyArray_ISNUMBER(array) and not cnp.PyArray_ISCOMPLEX(array):
        return NPY_FLOAT64
    if cnp.PyArray_ISUSERDEF(array) and np.can_cast(array.dtype, np.float32):  # bfloat16
        return NPY_FLOAT32
    raise TypeError(f"{name} must hold real numbers, not {array.dtype}")


cdef int common_type(ndarray first, str first_name, ndarray second, str second_name) except -1:
    # NPY_FLOAT64 is the larger number.
    return max(arithmetic_type(first, first_name), arithmetic_type(second, second_name))


cdef ndarray as_real(ndarray array, str name, int kind):
    arithmetic_type(array, name)
    return as_type(array, kind)


cdef ndarray read_apart(value, str name, ndarray target, str target_name):
    """A real input, not yet converted, of a call that updates `target` in place."""
    cdef ndarray array = as_array(value, name)
    arithmetic_type(array, name)
    check_apart(target, target_name, array, name)
    return array


cdef ndarray read_real(value, str name, ndarray target, str target_name):
    return as_type(read_apart(value, name, target, target_name), cnp.PyArray_TYPE(target))


cdef str entry(ndarray array, str name, Py_ssize_t position):
    """Such as 'index[3, 1] = 7', for messages."""
    where = np.unravel_index(position, shape_of(array))
    brackets = f"[{', '.join(map(str, where))}]" if where else ""
    return f"{name}{brackets} = {array[where]}"


cdef ndarray as_integers(ndarray array, str name, too_large):
    """int32 or int64. `too_large` is the error for a value that fits neither."""
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(array)
    if not cnp.PyArray_ISINTEGER(array):
        # An empty list arrives as float64.
        if cnp.PyArray_SIZE(array) or cnp.PyArray_TYPE(array) != NPY_FLOAT64:
            raise TypeError(f"{name} must hold integers, not {array.dtype}")
    elif cnp.PyArray_ISUNSIGNED(array) and size == 8 and cnp.PyArray_SIZE(array):
        if int(array.max()) > INT64_MAX:
            raise too_large(f"{entry(array, name, array.argmax())} is too large")
    elif size < 4 or size == 4 and cnp.PyArray_ISSIGNED(array):
        return as_type(array, cnp.NPY_INT32)
    return as_type(array, NPY_INT64)


cdef ndarray read_integers(value, str name, too_large):
    return as_integers(as_array(value, name, too_large), name, too_large)


cdef ndarray as_column(ndarray array, str name, str rows, str hint=""):
    """The (n,) view of an (n,) or (n, 1) array."""
    if array.ndim == 2 and array.shape[1] == 1:
        return array[:, 0]
    if array.ndim != 1:
        raise ValueError(
            f"{name} must have shape ({rows},) or ({rows}, 1), not {shape_of(array)}{hint}"
        )
    return array


cdef inline Indices indices_of(ndarray integers) noexcept:
    return Indices(PyArray_BYTES(integers), cnp.PyArray_ITEMSIZE(integers) == 8)


cdef Py_ssize_t find_outside(ndarray integers, int64_t low, int64_t stop) noexcept:
    cdef Indices indices = indices_of(integers)
    cdef Py_ssize_t count = cnp.PyArray_SIZE(integers), position
    if count < 4096:  # quicker than releasing the GIL and waiting for it
        return first_outside(KERNELS32, indices, count, low, stop)
    with nogil:
        position = first_outside(KERNELS32, indices, count, low, stop)
    return position


cdef int check_range(ndarray integers, str name, int64_t low, int64_t stop, str unit) except -1:
    cdef Py_ssize_t position = find_outside(integers, low, stop)
    if position >= 0:
        raise IndexError(f"{entry(integers, name, position)} is out of range for {stop} {unit}")
    return 0


cdef ndarray frozen_copy(ndarray array, str name, int kind):
    """A copy that cannot be made writable again, since its memory belongs to a bytes object."""
    array = as_real(array, name, kind)
    return np.frombuffer(array.tobytes(), array.dtype).reshape(shape_of(array))
